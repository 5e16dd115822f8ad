"""Why a request was not answered, in the form that OpenAI's clients read."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from revise_vqatd.errors import TransientError, UserError

RETRY_SECONDS = 2
EXPECTED = (HTTPException, RequestValidationError, UserError)


def describe(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The status and the body. 429 and 503 are worth trying again."""
    status, message = cause(error)
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message.encode(errors="replace").decode(), "type": kind, "code": status}}


def respond(error: BaseException) -> JSONResponse:
    status, body = describe(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status in (429, 503):
        headers["Retry-After"] = str(RETRY_SECONDS)
    return JSONResponse(body, status, headers)


def cause(error: BaseException) -> tuple[int, str]:
    if isinstance(error, RayTaskError):
        return cause(error.cause)
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 400, _format_validation_error(error)
    if isinstance(error, UserError):
        return 413 if str(error).startswith(("image too large", "too many pixels")) else 400, str(error)
    if isinstance(error, BackPressureError):
        return 429, "too many requests are waiting for this model; try again shortly"
    if isinstance(error, TimeoutError):
        return 503, "the model did not answer in time; try again"
    if isinstance(error, TransientError | RayError | RayServeException):
        return 503, "the model's replica was lost or is unavailable; try again"
    return 500, f"the model failed with {type(error).__name__}"


def _format_validation_error(error: RequestValidationError) -> str:
    """An unknown field comes first, because it is often the misspelling of one that is missing."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    path = ".".join(map(str, problem["loc"][1:])) if problem["type"] != "json_invalid" else ""
    if not path and isinstance(problem.get("input"), bytes):
        return "Content-Type: expected application/json"
    message = "unknown field" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{path or 'the request body':.200}: {message:.300}"
