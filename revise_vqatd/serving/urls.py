"""The picture behind an `image_url`. A path is never opened, and a URL is fetched only from an allowed host."""

import base64
from collections.abc import Sequence

import aiohttp
from yarl import URL

from revise_vqatd.errors import RowError
from revise_vqatd.serving.guard import MAX_BODY_BYTES

FETCH_SECONDS = 20


async def read(url: str, allowed: Sequence[str]) -> bytes:
    if url[:5].lower() == "data:":
        try:
            return base64.b64decode(url.partition(",")[2])
        except ValueError:
            raise RowError("broken image: the data URL is not base64") from None
    try:
        target = URL(url)
        may = target.scheme in ("http", "https") and any(_matches(target, URL(f"//{host}")) for host in allowed)
    except ValueError:
        may = False
    if not may:
        raise RowError("image not fetched: send it as a data URL, or have the operator allow its host")
    try:
        return await _fetch(target)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RowError(f"image not fetched: {target.host} gave {type(error).__name__}") from None


def _matches(target: URL, allowed: URL) -> bool:
    """A host with no port allows only the scheme's usual one."""
    port_fits = target.port == allowed.explicit_port if allowed.explicit_port else target.is_default_port()
    return target.raw_host == allowed.raw_host and port_fits


async def _fetch(target: URL) -> bytes:
    """A redirect is not followed, since it could lead anywhere."""
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FETCH_SECONDS)) as session,
        session.get(target, allow_redirects=False) as response,
    ):
        if response.status != 200:
            raise RowError(f"image not fetched: {target.host} answered {response.status}")
        content = bytearray()
        async for chunk in response.content.iter_any():
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                raise RowError(f"image too large: the limit is {MAX_BODY_BYTES:,} bytes")
        return bytes(content)
