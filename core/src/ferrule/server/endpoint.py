"""A POST route, in plain ASGI: nothing stands between a token and the socket."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.utils import random_uuid

from .errors import ApiError
from .service import Service

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}


def json_response(
    data: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"retry-after": "1"} if error.status == 429 else {}
    return json_response(error.body(), error.status, {**(headers or {}), **retry})


class Endpoint:
    def __init__(self, service: Service, path: str) -> None:
        self._service, self._path = service, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read_body(scope, receive, self._service.args.max_body_bytes)
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        # A task of its own also spares each token the way down through the middleware's frames.
        answer = asyncio.create_task(self._answer(data, scope, receive, send))
        departure = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            answer.cancel()
        if answer.done():
            answer.result()

    async def _answer(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, headers = Headers(scope=scope).get("x-request-id"), {}
        if self._service.args.enable_request_id_headers:
            request_id = headers["x-request-id"] = request_id or random_uuid()
        try:
            reply = await self._service.answer(self._path, data, request_id, _Events(send, headers))
        except ApiError as error:
            return await error_response(error, headers)(scope, receive, send)
        if reply is not None:
            await json_response(reply, 200, headers)(scope, receive, send)


class _Events:
    def __init__(self, send: Send, headers: dict[str, str]) -> None:
        self._send, self._headers = send, headers

    def begin(self) -> Awaitable[None]:
        headers = Headers(_STREAM_HEADERS | self._headers).raw
        return self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def write(self, frames: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": frames, "more_body": True})

    def end(self, frames: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": frames, "more_body": False})


async def _read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    declared = int(Headers(scope=scope).get("content-length", 0))
    parts, size = [], 0
    while max(declared, size) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ApiError.malformed("the client left before it had sent the body")
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if not message.get("more_body") and size <= limit:
            return b"".join(parts)
    raise ApiError(
        413,
        f"the body has {max(declared, size)} bytes or more and the limit is {limit}; split the "
        "request, or raise --max-body-bytes",
    )


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
