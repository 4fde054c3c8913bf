"""What a connection may cost before the application sees it: bytes of headers, and time.

uvicorn's protocol limits neither, and times a connection only between a reply and the next byte.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..args import ServerArgs
from ..errors import ApiError
from .refusals import refuse

_MIN_BYTES_PER_SECOND = 1024
_MAX_PIPELINED = 64
# A reader may be a program in a debugger, so it gets this many times as long as a sender.
_READERS_PATIENCE = 10


def limited_protocol(args: ServerArgs) -> type[asyncio.Protocol]:
    """For uvicorn's `http`."""

    class Protocol(_LimitedProtocol):
        max_header_bytes, timeout = args.max_header_bytes, args.receive_timeout

    return Protocol


class _LimitedProtocol(HttpToolsProtocol):
    """The connection is closed when the client has kept the server waiting past `_due`."""

    max_header_bytes: int
    timeout: float
    _due: float

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._num_header_bytes = 0  # in a row, of headers, trailers or a chunk's extensions
        self._wait(self.timeout)
        self._timer = self.loop.call_later(self.timeout, self._check_time)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not (room := self.max_header_bytes - self._num_header_bytes):
                return self._refuse_headers()
            piece, data = data[:room], data[room:]
            self._num_header_bytes += len(piece)
            super().data_received(piece)
            if len(self.pipeline) > _MAX_PIPELINED:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        self._num_header_bytes = 0
        if not self.flow.write_paused:
            self._wait(self.timeout)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_header_bytes = 0
        earned = min(self._due + len(body) / _MIN_BYTES_PER_SECOND, self.loop.time() + self.timeout)
        self._due = max(self._due, earned)
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._due = max(self._due, self.loop.time() + self.timeout_keep_alive + self.timeout)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._wait(_READERS_PATIENCE * self.timeout)
        super().pause_writing()

    def _wait(self, seconds: float) -> None:
        self._due = self.loop.time() + seconds

    def _check_time(self) -> None:
        if self.transport.get_protocol() is not self:  # a middleware has made a WebSocket of it
            return
        if self._is_servers_turn():
            self._wait(self.timeout)
        if (left := self._due - self.loop.time()) > 0:
            self._timer = self.loop.call_later(min(left, self.timeout), self._check_time)
        else:
            self.transport.abort()

    def _is_servers_turn(self) -> bool:
        if self.flow.write_paused or self.cycle is None or self.cycle.response_complete:
            return False
        return self.flow.read_paused or not self.cycle.more_body

    def _refuse_headers(self) -> None:
        message = (
            f"the headers have more than {self.max_header_bytes} bytes; send fewer, or raise "
            "--max-header-bytes"
        )
        response = refuse({}, ApiError(431, message), {"connection": "close"})
        lines = [b"HTTP/1.1 431 Request Header Fields Too Large"]
        lines += map(b": ".join, response.raw_headers)
        self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()
