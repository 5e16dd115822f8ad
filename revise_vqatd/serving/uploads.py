"""Bounds the time and the ingress slots that slow request bodies can take."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

READ_TIMEOUT_SECONDS = 20
"""Between two chunks of a body."""
BODY_TIMEOUT_SECONDS = 600
"""For a whole body."""


class UploadLimitMiddleware:
    """Beyond `max_uploads`, the upload that has been idle longest gets 429, so that stalled ones block no other."""

    def __init__(self, app: ASGIApp, max_uploads: int, read_timeout: float = READ_TIMEOUT_SECONDS) -> None:
        self.app, self.max_uploads, self.read_timeout = app, max_uploads, read_timeout
        self._pending_reads: list[asyncio.Timeout] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        deadline = asyncio.get_running_loop().time() + BODY_TIMEOUT_SECONDS
        has_more_body = True

        async def receive_with_timeout() -> Message:
            nonlocal has_more_body
            if not has_more_body:  # A streaming response waits here for a disconnect.
                return await receive()
            message = await self._read_chunk(receive, deadline)
            has_more_body = message.get("more_body", False)
            return message

        return await self.app(scope, receive_with_timeout, send)

    async def _read_chunk(self, receive: Receive, deadline: float) -> Message:
        now = asyncio.get_running_loop().time()
        if len(self._pending_reads) >= self.max_uploads and not (oldest := self._pending_reads.pop(0)).expired():
            oldest.reschedule(now)
        try:
            async with asyncio.timeout_at(min(deadline, now + self.read_timeout)) as timeout:
                self._pending_reads.append(timeout)
                return await receive()
        except TimeoutError:
            if timeout in self._pending_reads:
                limits = f"{self.read_timeout:g} s between chunks and {BODY_TIMEOUT_SECONDS} s in total"
                status, message = 408, f"the request body timed out: the limits are {limits}"
            else:
                status, message = 429, f"more than {self.max_uploads} uploads are in progress; try again shortly"
            raise HTTPException(status, message, {"Connection": "close"}) from None
        finally:
            if timeout in self._pending_reads:
                self._pending_reads.remove(timeout)
