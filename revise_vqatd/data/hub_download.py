"""Downloads from the Hugging Face hub, with its failures classified as transient or as the user's to resolve."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, get_session, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from revise_vqatd.data.stores import retried
from revise_vqatd.errors import TransientError, UserError

CONNECTION_ERRORS = (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError, errors.XetDownloadError)


@contextmanager
def _translate_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, httpx2.HTTPError, errors.XetDownloadError) as error:
        raise _classify_error(repository, error) from error


def _classify_error(repository: str, error: BaseException) -> Exception:
    # For a failed request, huggingface_hub raises "not in the local cache" from the actual error.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError | httpx2.HTTPStatusError) else 0
    if isinstance(error, errors.GatedRepoError):
        return UserError(
            f"access is needed for the gated model {repository!r}: request it at {constants.ENDPOINT}/{repository}, "
            f"then set HF_TOKEN or run `hf auth login`. The hub gave {cause}"
        )
    if isinstance(error, CONNECTION_ERRORS) or status in (408, 429) or status >= 500:
        return TransientError(
            f"cannot fetch {repository!r}, which is not a local directory, from the Hugging Face hub: {cause}"
        )
    return UserError(f"no model {repository!r}: it is not a local directory, and the Hugging Face hub gave {cause}")


def _set_default_timeout(request: httpx2.Request) -> None:
    """huggingface_hub sends its API requests with no timeout, so a stalled hub would block forever."""
    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: seconds or constants.HF_HUB_DOWNLOAD_TIMEOUT for phase, seconds in timeouts.items()
    }


@retried(_translate_errors)
def download_snapshot(repository: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """The local directory with the repository's files that match `patterns`. Its name is the commit."""
    request_hooks = get_session().event_hooks["request"]
    request_hooks.append(_set_default_timeout)
    filters: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": ["training/*"]}
    try:
        with disable_progress_bars():
            return Path(snapshot_download(repository, revision=revision, **filters))
    finally:
        request_hooks.remove(_set_default_timeout)
