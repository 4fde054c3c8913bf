"""A POST route, in plain ASGI: nothing stands between a token and the socket."""

import asyncio
from collections.abc import Awaitable, Coroutine, Mapping
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.utils import random_uuid

from .errors import ApiError
from .replies import Json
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
        exchange = _Exchange(scope, send, self._service.args.enable_request_id_headers)
        try:
            data = await _read_body(scope, receive, self._service.args.max_body_bytes)
            answer = self._service.answer(self._path, data, exchange.request_id, exchange)
            reply = await _unless_disconnected(answer, receive)
        except ApiError as error:
            if not exchange.is_streaming:
                await error_response(error, exchange.headers(None))(scope, receive, send)
        else:
            if reply is not None:
                headers = exchange.headers(reply.get("id"))
                await json_response(reply, 200, headers)(scope, receive, send)


class _Exchange:
    """One request's id, and the sink for its stream."""

    def __init__(self, scope: Scope, send: Send, returns_id: bool) -> None:
        self.request_id = Headers(scope=scope).get("x-request-id")
        self.is_streaming = False
        self._send, self._returns_id = send, returns_id

    def headers(self, reply_id: str | None) -> dict[str, str]:
        if not self._returns_id:
            return {}
        return {"x-request-id": self.request_id or quote(reply_id or random_uuid())}

    def begin(self, reply_id: str) -> Awaitable[None]:
        self.is_streaming = True
        headers = Headers(_STREAM_HEADERS | self.headers(reply_id)).raw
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
            raise _client_left()
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if not message.get("more_body") and size <= limit:
            return b"".join(parts)
    raise ApiError(
        413,
        f"the body has {max(declared, size)} bytes or more and the limit is {limit}; split the "
        "request, or raise --max-body-bytes",
    )


async def _unless_disconnected(
    answer: Coroutine[Any, Any, Json | None], receive: Receive
) -> Json | None:
    """A task of its own also spares each chunk the way down through the middleware's frames."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    answering, leaving = asyncio.create_task(answer), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        answering.cancel()
    if not answering.done():
        raise _client_left()
    return answering.result()


def _client_left() -> ApiError:
    """Nobody will read this, but middleware expects every request to get a response."""
    return ApiError(499, "the client closed the connection", kind="Client Closed Request")
