"""The HTTP application."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import HTMLResponse, JSONResponse, Response

from revise_vqatd.records import Result, Step
from revise_vqatd.report import pictures
from revise_vqatd.report.page import render
from revise_vqatd.serving import chat, events, refusals
from revise_vqatd.serving.desk import Asked, Desk
from revise_vqatd.serving.explain_request import ExplainForm, validate_form_fields
from revise_vqatd.serving.guard import Guard
from revise_vqatd.serving.parsing import StrictRoute
from revise_vqatd.serving.uploads import UploadLimitMiddleware

PREVIEW = 640


def application(desk: Desk, allowed: Sequence[str], key: str | None, max_uploads: int) -> FastAPI:
    app = FastAPIOffline(
        title="revise-vqatd",
        version=version("revise-vqatd"),
        summary="Answers questions about images, with reasons.",
        redoc_url=None,
    )
    app.router.route_class = StrictRoute
    app.add_middleware(UploadLimitMiddleware, max_uploads=max_uploads)
    app.add_middleware(Guard, key=key)
    for kind in refusals.EXPECTED:
        app.add_exception_handler(kind, lambda _, error: refusals.respond(error))
    app.include_router(chat.routes(desk, allowed))
    page = render("revise_vqatd.serving", "page", locked=bool(key))

    @app.post("/v1/explain", response_model=None, dependencies=[Depends(validate_form_fields)])
    async def explain(form: Annotated[ExplainForm, Form(media_type="multipart/form-data")]) -> Any:
        """Answers one question, as a result row."""
        content = await form.image.read() if form.image else None
        asked = Asked(desk.find(form.model), content, form.build_question())

        def row(result: Result) -> dict[str, Any]:
            return {"model": asked.offer.name, "choices": asked.question.choices or None, **result.as_row()}

        if not form.stream:
            return JSONResponse(row(await desk.explain(asked)))
        previews = [await asyncio.to_thread(_preview, content)] if content and form.heat_maps else []

        def told(reply: Step | Result) -> Iterator[dict[str, Any]]:
            if previews:
                yield previews.pop()
            if isinstance(reply, Result):
                yield {"result": row(reply)}
            elif form.heat_maps and reply.attention:
                yield {"step": asdict(reply), "heat_map": pictures.data_url(pictures.heat_map(reply.attention))}
            else:
                yield {"step": asdict(reply)}

        return await events.stream(desk, asked, told)

    @app.get("/healthz")
    async def health() -> JSONResponse:
        """200 once every model has a replica, or may have none."""
        replicas = await desk.replicas()
        ready = all(replicas[offer.name] or not offer.served.min_replicas for offer in desk.offers)
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus."""
        await desk.replicas()
        return Response(generate_latest(desk.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(page, headers={"X-Frame-Options": "DENY"})

    return app


def _preview(content: bytes) -> dict[str, Any]:
    """Browsers cannot show every format that the models read."""
    image = pictures.thumbnail(content, PREVIEW)
    return {"picture": pictures.data_url(image), "shape": image.width / image.height}
