"""Typed messages between two processes, as MessagePack over a socket that only they hold."""

import select
import socket
import struct
import threading
from array import array
from collections import deque
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from ferrule.backend.shapes import Buckets, Shape

_Message = TypeVar("_Message")

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 18
_CHUNK_BYTES = 1 << 16  # small enough for the heap, where no allocation is a system call


class Channel(Generic[_Message]):
    """`send` never waits for the other end. Nothing is pickled, so a message can run no code."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)
        self.connection = connection
        self._decoder = msgspec.msgpack.Decoder(incoming, dec_hook=_from_plain)
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._received = bytearray()
        self._backlog: deque[memoryview] = deque()
        self._lock = threading.Lock()
        self._writer: threading.Thread | None = None
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @property
    def is_mid_message(self) -> bool:
        return bool(self._received)

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: object) -> None:
        """If the other end is gone the message is dropped, and `receive` will say so."""
        self.send_frame(encode(message))

    def send_frame(self, frame: bytearray) -> None:
        with self._lock:
            if self._backlog:
                self._backlog.append(memoryview(frame))
            elif (num_sent := self._send_what_fits(frame)) < len(frame):
                self._backlog.append(memoryview(frame)[num_sent:])
                self._writer = threading.Thread(target=self._send_backlog, daemon=True)
                self._writer.start()

    def receive(self, *, wait: bool = False) -> list[_Message]:
        """All that has come; with `wait`, at least one. After the last, raises `EOFError`."""
        messages: list[_Message] = []
        while True:
            flags = 0 if wait and not messages else socket.MSG_DONTWAIT
            try:
                size = self.connection.recv_into(self._scratch, 0, flags)
            except BlockingIOError:
                return messages
            except OSError:  # reset, or over TCP unreachable
                size = 0
            if not size and not messages:
                raise EOFError
            self._received += self._scratch[:size]
            while (message := self._unpack()) is not None:
                messages.append(message)
            if messages and size < _READ_BYTES:
                return messages

    def receive_one(self, seconds: float) -> _Message | None:
        """None after so long a silence. An interrupt may lose this message, but no other."""
        while (message := self._unpack()) is None:
            if not self._readable.poll(seconds * 1000):
                return None
            size = len(self._received)
            try:  # as one call into C, so that no signal handler runs between reading and keeping
                any(map(self._received.extend, map(self.connection.recv, [_CHUNK_BYTES])))
            except OSError as error:
                if error.errno is None:  # a signal handler's
                    raise
            if len(self._received) == size:
                raise EOFError
        return message

    def poll(self, seconds: float) -> bool:
        """Waits for bytes, or the end. Unlike `receive`, it loses nothing if interrupted."""
        return bool(self._readable.poll(seconds * 1000))

    def flush(self, timeout: float) -> None:
        if self._writer:
            self._writer.join(timeout)

    def hang_up(self) -> None:
        """Both ends get `EOFError` next. Any thread may call this."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.flush(1)
        self.connection.close()

    def _unpack(self) -> _Message | None:
        received, size = self._received, len(self._received)
        if size < _LENGTH.size or size < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
            return None
        message = self._decoder.decode(memoryview(received)[_LENGTH.size : end])
        del received[:end]
        return message

    def _send_what_fits(self, frame: bytearray | memoryview) -> int:
        try:
            return self.connection.send(frame, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0
        except OSError:
            return len(frame)

    def _send_backlog(self) -> None:
        """Not `sendall`: an event loop that watches the socket may have made it non-blocking."""
        writable = select.poll()
        with suppress(ValueError):  # it is closed already
            writable.register(self.connection, select.POLLOUT)
        while True:
            rest = self._backlog[0]
            while rest := rest[self._send_what_fits(rest) :]:
                writable.poll()
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


def encode(message: object) -> bytearray:
    """A frame, which any number of channels can send."""
    frame = bytearray(_LENGTH.size)
    _encoder.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def _to_plain(value: object) -> object:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype.char, value.shape, value.tobytes()
    if isinstance(value, array):
        return value.typecode, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Buckets):
        return value.shapes, value.eager
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _from_plain(kind: Any, plain: Any) -> object:
    if kind is Buckets:
        shapes, eager = plain
        return Buckets((Shape(*shape) for shape in shapes), eager=eager)
    if kind is array:
        return array(*plain)
    dtype, shape, data = plain
    flat = np.frombuffer(bytearray(data), dtype)  # a copy that torch may write to
    return flat if len(shape) == 1 else flat.reshape(shape)


_encoder = msgspec.msgpack.Encoder(enc_hook=_to_plain)
