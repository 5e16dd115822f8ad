import asyncio

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from revise_vqatd.serving.uploads import UploadLimitMiddleware


async def read_body(scope, receive, send):
    await Request(scope, receive).body()


def test_a_stalled_body_times_out_with_408():
    middleware = UploadLimitMiddleware(read_body, max_uploads=1, read_timeout=0)
    with pytest.raises(HTTPException, match="408: the request body timed out"):
        asyncio.run(middleware({"type": "http"}, asyncio.Event().wait, None))


def test_waiting_for_a_disconnect_after_the_body_has_no_timeout():
    messages = [{"type": "http.request"}, {"type": "http.disconnect"}]

    async def receive():
        if len(messages) == 1:
            await asyncio.sleep(0.01)
        return messages.pop(0)

    async def wait_for_disconnect(scope, receive, send):
        await receive()
        return await receive()

    middleware = UploadLimitMiddleware(wait_for_disconnect, max_uploads=1, read_timeout=0)
    assert asyncio.run(middleware({"type": "http"}, receive, None)) == {"type": "http.disconnect"}
