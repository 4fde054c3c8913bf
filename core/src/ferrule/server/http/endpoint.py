"""A POST route, in plain ASGI: nothing stands between a token and the socket."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.text.checks import InputError
from ferrule.utils import random_uuid

from .. import costs
from ..budget import Account
from ..errors import ApiError, client_left
from ..replies import Json
from ..service import Service
from .refusals import error_response, json_response, report
from .tracing import Span, Tracer

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}
# The next piece waits for the client, so a reply counts in the budget until it has been read.
_PIECE_BYTES = 2**18


class Endpoint:
    def __init__(self, service: Service, path: str, tracer: Tracer | None = None) -> None:
        self._service, self._path, self._tracer = service, path, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        span = self._tracer.span(self._path, Headers(scope=scope)) if self._tracer else None
        exchange = _Exchange(scope, send, self._service.args.enable_request_id_headers, span)
        with Account(self._service.budget) as account:
            try:
                if (response := await self._answer(account, exchange, scope, receive)) is not None:
                    await exchange.respond(response)
            except (ApiError, InputError) as error:
                await exchange.fail(ApiError.of(error))
            finally:
                if span:
                    span.end()

    async def _answer(
        self, account: Account, exchange: "_Exchange", scope: Scope, receive: Receive
    ) -> Response | None:
        service, on_submit = self._service, exchange.span.watch if exchange.span else None
        data = await read_bytes(scope, receive, account, service.args.max_body_bytes)
        answer = service.answer(
            self._path, data, exchange.request_id, exchange, account=account, on_submit=on_submit
        )
        if (reply := await _unless_disconnected(answer, receive)) is None:
            return None
        return json_response(reply, 200, exchange.headers(reply.get("id")))


class _Exchange:
    """One request's id, and the sink for its stream."""

    def __init__(self, scope: Scope, send: Send, returns_id: bool, span: Span | None) -> None:
        self.request_id = Headers(scope=scope).get("x-request-id")
        self.span = span
        self._is_streaming = self._has_ended = False
        self._scope, self._send, self._returns_id = scope, send, returns_id

    def headers(self, reply_id: str | None) -> dict[str, str]:
        if not self._returns_id:
            return {}
        return {"x-request-id": self.request_id or quote(reply_id or random_uuid())}

    def begin(self, reply_id: str | None) -> Awaitable[None]:
        self._is_streaming = True
        headers = Headers(_STREAM_HEADERS | self.headers(reply_id)).raw
        return self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def write(self, frames: bytes) -> Awaitable[None]:
        if len(frames) > _PIECE_BYTES:
            return self._send_pieces(frames, is_last=False)
        return self._send({"type": "http.response.body", "body": frames, "more_body": True})

    def end(self, frames: bytes, error: ApiError | None) -> Awaitable[None]:
        self._has_ended = True
        if error:
            self._report(error)
        return self._send_pieces(frames, is_last=True)

    async def fail(self, error: ApiError) -> None:
        if self._is_streaming:  # the client has left, perhaps as soon as it had the last event
            if not self._has_ended:
                self._report(error)
        elif error.frames:
            await self.begin(None)
            await self.end(error.frames, error)
        else:
            self._report(error)
            await self.respond(error_response(self._scope, error, self.headers(None)))

    async def respond(self, response: Response) -> None:
        status, headers = response.status_code, response.raw_headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send_pieces(bytes(response.body), is_last=True)

    async def _send_pieces(self, data: bytes, *, is_last: bool) -> None:
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece, has_more = data[start:end], not is_last or end < len(data)
            await self._send({"type": "http.response.body", "body": piece, "more_body": has_more})

    def _report(self, error: ApiError) -> None:
        report(self._scope, error)
        if self.span:
            self.span.fail(error)


async def read_bytes(scope: Scope, receive: Receive, account: Account, limit: int) -> bytes:
    declared = int(Headers(scope=scope).get("content-length", 0))
    parts, size = [], 0
    while max(declared, size) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise client_left()
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        account.hold(costs.BODY, len(parts[-1]))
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
        raise client_left()
    try:
        return answering.result()
    finally:
        del answering  # an error's traceback has this frame, and the cycle would keep the body
