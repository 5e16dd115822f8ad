"""Steps as server-sent events."""

import json
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any

from starlette.responses import StreamingResponse

from revise_vqatd.records import Result, Step
from revise_vqatd.serving import refusals
from revise_vqatd.serving.desk import Asked, Desk


async def stream(
    desk: Desk, asked: Asked, events: Callable[[Step | Result], Iterable[dict[str, Any]]]
) -> StreamingResponse:
    """Waits for the first step, so that a refusal has its own status. A later failure is an `error` event."""
    replies: Any = desk.stream(asked)
    first = await anext(replies)

    async def lines() -> AsyncIterator[str]:
        async with aclosing(replies):
            try:
                yield _lines(events(first))
                async for reply in replies:
                    yield _lines(events(reply))
            except Exception as error:
                yield _lines([refusals.describe(error)[1]])
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


def _lines(events: Iterable[dict[str, Any]]) -> str:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)
