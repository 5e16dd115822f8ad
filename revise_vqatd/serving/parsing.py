"""Strict request parsing. Whatever FastAPI would drop, overwrite or decode by guessing is a 400 that names it."""

import json
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any
from urllib.parse import parse_qsl

from fastapi.routing import APIRoute
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

MAX_FORM_FIELDS = 1000


def build_field_error(name: str, problem: str) -> HTTPException:
    return HTTPException(400, f"{name[:100]}: {problem}")


class StrictRoute(APIRoute):
    """A route that takes no query parameters, and whose body is parsed by `StrictRequest`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            for name in request.query_params:
                raise build_field_error(name, "unknown query parameter; fields are read from the request body only")
            return await handler(StrictRequest(request.scope, request.receive))

        return handle_request


class StrictRequest(Request):
    async def json(self) -> Any:
        return json.loads(await self.body(), object_pairs_hook=_build_json_object)

    async def _get_form(self, **limits: Any) -> FormData:
        if self._form is None:
            try:
                self._form = await self._parse_form(limits)
            except MultiPartException as error:
                raise build_field_error("the request body", error.message) from None
        return self._form

    async def _parse_form(self, limits: dict[str, Any]) -> FormData:
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type == "multipart/form-data":
            async with aclosing(self.stream()) as stream:
                return await _StrictMultiPartParser(self.headers, stream, **limits).parse()
        if media_type == "application/x-www-form-urlencoded":
            return _parse_urlencoded(await self.body())
        raise build_field_error("Content-Type", f"expected multipart/form-data, as curl -F sends, got {media_type!r}")


class _StrictMultiPartParser(MultiPartParser):
    """Starlette's parser reads invalid UTF-8 as Latin-1, and drops the last field of a truncated body."""

    is_complete = False

    def on_part_end(self) -> None:
        part = self._current_part
        if part.file is None:
            _require_unicode(part.field_name, part.data.decode(errors="surrogateescape"))
        super().on_part_end()

    def on_end(self) -> None:
        self.is_complete = True

    async def parse(self) -> FormData:
        form = await super().parse()
        if not self.is_complete:
            await form.close()
            raise MultiPartException("the multipart data ends before its closing boundary")
        return form


def _parse_urlencoded(body: bytes) -> FormData:
    text = body.decode(errors="surrogateescape")
    try:
        fields = parse_qsl(text, keep_blank_values=True, errors="surrogateescape", max_num_fields=MAX_FORM_FIELDS)
    except ValueError:
        raise build_field_error("the request body", f"more than {MAX_FORM_FIELDS:,} fields") from None
    for name, value in fields:
        _require_unicode(name, [name, value])
    return FormData([*fields])


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise build_field_error(name, "repeated key in one JSON object")
        _require_unicode(name, [name, value])
        fields[name] = value
    return fields


def _require_unicode(name: str, value: Any) -> None:
    """Checks a string, or the strings in nested lists. Nested objects were checked when they were built."""
    if isinstance(value, list):
        for item in value:
            _require_unicode(name, item)
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            problem = f"not valid UTF-8 text: a lone surrogate or an invalid byte at character {error.start}"
            raise build_field_error(name, problem) from None
