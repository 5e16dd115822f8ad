"""What every request must pass before it is read: who may ask, and how much they may send."""

import secrets
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from revise_vqatd.serving import refusals
from revise_vqatd.serving.config import KEY_VARIABLE, is_loopback

MAX_BODY_BYTES = 32_000_000
PUBLIC = ("/healthz", "/docs", "/openapi.json", "/static-offline-docs/")
"""With the page itself, these hold nothing of the operator's, and need no key."""


class Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self._admit(Request(scope))
        except HTTPException as refusal:
            return await refusals.respond(refusal)(scope, receive, send)
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            _limit(received := received + len(message.get("body", b"")))
            return message

        return await self.app(scope, limited, send)

    def _admit(self, request: Request) -> None:
        path, headers = request.scope["path"], request.headers
        if not self.key:
            _require_local(request)
        elif path != "/" and not path.startswith(PUBLIC):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                given.strip().encode("latin-1"), self.key.encode()
            ):
                raise HTTPException(
                    401, "send the API key as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"}
                )
        _limit(int(headers.get("content-length", 0)))


def _require_local(request: Request) -> None:
    """With no key, only this machine may ask, and not for another site's page that is open in its browser."""
    host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname) and (not origin or urlsplit(origin).netloc == host)
    except ValueError:
        local = False
    if not (local and request.client and is_loopback(request.client.host)):
        raise HTTPException(403, f"without {KEY_VARIABLE}, this server answers only its own machine, as localhost")


def _limit(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"request too large: the limit is {MAX_BODY_BYTES:,} bytes")
