"""Sending one message to every rank, so that Ctrl-C never leaves it with some and not others."""

import socket
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from ferrule.ipc.channel import Channel

from .interrupts import whole

_AT_ONCE = int(socket.MSG_DONTWAIT)


class Broadcaster:
    """Python runs no signal handler within one call into C, so one call writes to all sockets
    and notes how much each took. Only what they leave needs the cost of `whole`.
    """

    def __init__(self, channels: Sequence[Channel[Any]], on_torn: Callable[[str], None]) -> None:
        self._channels, self._on_torn = channels, on_torn
        self._sockets = [channel.connection for channel in channels]
        self._open: tuple[bytearray, list[int]] | None = None
        self._may_have_backlog = False

    def send(self, frame: bytearray) -> None:
        """If it is interrupted, all ranks get the frame or none does."""
        if self._open:  # a second interrupt came before the first was dealt with
            self._finish()
        if self._may_have_backlog:
            self._may_have_backlog = any(channel.has_backlog for channel in self._channels)
        counts: list[int] = []
        try:
            self._open = frame, counts
            if not self._may_have_backlog:
                counts += map(socket.socket.send, self._sockets, repeat(frame), repeat(_AT_ONCE))
            if sum(counts) < len(frame) * len(self._sockets):
                self._finish()
            self._open = None
        except BaseException as error:
            self._finish()
            if not _is_sockets(error):
                raise

    def _finish(self) -> None:
        with whole(self._on_torn):
            if self._open:
                (frame, counts), self._open, self._may_have_backlog = self._open, None, True
                for channel, count in zip(self._channels, chain(counts, repeat(0)), strict=False):
                    if count < len(frame):
                        channel.send_frame(frame[count:] if count else frame)


def _is_sockets(error: BaseException) -> bool:
    """A full or a dead socket's, which its channel deals with, and not a signal handler's."""
    return isinstance(error, OSError) and error.errno is not None
