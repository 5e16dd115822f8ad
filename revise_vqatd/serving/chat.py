"""The routes that OpenAI's clients call."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter

from revise_vqatd.records import Result, Step
from revise_vqatd.serving import events, urls
from revise_vqatd.serving.chat_request import ChatRequest
from revise_vqatd.serving.config import Offer
from revise_vqatd.serving.desk import Asked, Desk
from revise_vqatd.serving.parsing import StrictRoute


def routes(desk: Desk, allowed: Sequence[str]) -> APIRouter:
    router, started = APIRouter(prefix="/v1", tags=["OpenAI"], route_class=StrictRoute), int(time.time())

    def describe(offer: Offer) -> dict[str, Any]:
        ours = {"kind": offer.reference.kind, "heat_map": offer.reference.heat_map}
        return {"id": offer.name, "object": "model", "created": started, "owned_by": "revise-vqatd", **ours}

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(offer) for offer in desk.offers]}

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return describe(desk.find(name))

    @router.post("/chat/completions", response_model=None)
    async def complete(chat: ChatRequest) -> Any:
        """The content is the answer with its reason, and `result` is the whole row. Steps stream as reasoning."""
        offer, question, image_url = desk.find(chat.model), chat.build_question(), chat.get_image_url()
        asked = Asked(offer, None if image_url is None else await urls.read(image_url, allowed), question)
        head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": offer.name,
            "ignored": chat.list_ignored_fields(),
        }
        if chat.stream:
            return await events.stream(desk, asked, lambda reply: _chunks(head, reply))
        result = await desk.explain(asked)
        message = {"role": "assistant", "content": result.sentence}
        choice = {"index": 0, "message": message, "finish_reason": _get_finish_reason(result)}
        return {**head, "object": "chat.completion", "choices": [choice], "result": result.as_row()}

    return router


def _get_finish_reason(result: Result) -> str:
    return "length" if result.truncated else "stop"


def _chunks(head: dict[str, Any], reply: Step | Result) -> Iterator[dict[str, Any]]:
    """A later step may overturn an earlier one, so only the result is content."""

    def chunk(delta: dict[str, str], finish: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    if isinstance(reply, Step):
        yield chunk({"content": "", "reasoning_content": f"{reply.caption}\n"}) | {"step": asdict(reply)}
    else:
        yield chunk({"role": "assistant", "content": reply.sentence})
        yield chunk({}, _get_finish_reason(reply)) | {"result": reply.as_row()}
