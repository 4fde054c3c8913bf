"""The process that runs llguidance, as its parent sees it.

It needs msgspec, which plain generation does not, so it is imported with the first grammar.
"""

import os
import socket
import weakref
from typing import NamedTuple

import psutil

from ferrule.ipc.channel import Channel
from ferrule.ipc.processes import Process, start_module
from ferrule.ipc.shared_rows import SharedRows

from .grammar import Grammar
from .messages import (
    Advance,
    Compile,
    Compiled,
    Event,
    Load,
    LookAhead,
    Masks,
    Release,
    Sample,
    mask_bytes,
)

_MAIN_MODULE = "ferrule.scheduling.grammar.main"
# Masks are computed in Rust's threads, which get more stack than the compilation had.
_STACK_BYTES = 2**25


class News(NamedTuple):
    compiled: dict[int, Compiled]
    masks: Masks | None


class GrammarProcess:
    """Starting it waits for nothing. It ends with `stop`, the last reference, or its parent."""

    def __init__(self, vocabulary: list[bytes]) -> None:
        ours, theirs = socket.socketpair()
        self.masks = SharedRows(mask_bytes(len(vocabulary)))
        self._channel = Channel[Event](ours, Event)
        self._parent_pid = os.getpid()
        env = {"RUST_MIN_STACK": str(_STACK_BYTES), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            files = theirs.fileno(), self.masks.fileno()
            self._child = start_module(_MAIN_MODULE, *files, descriptors=files, env=env)
        self.stop = weakref.finalize(
            self, _stop, self._child, self._channel, self.masks, self._parent_pid
        )
        self._channel.send(Load(vocabulary))

    @property
    def is_usable(self) -> bool:
        """A fork must start its own."""
        return os.getpid() == self._parent_pid and self._child.poll() is None

    @property
    def nbytes(self) -> int:
        """Its resident memory."""
        try:
            return psutil.Process(self._child.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def compile(self, key: int, grammar: Grammar) -> None:
        self._channel.send(Compile(key, grammar))

    def advance(self, samples: list[tuple[int, Sample, list[int]]]) -> None:
        self._channel.send(Advance(samples))

    def look_ahead(self, samples: list[tuple[int, Sample, list[int]]]) -> None:
        self._channel.send(LookAhead(samples))

    def release(self, key: int, sample: Sample | None = None) -> None:
        self._channel.send(Release(key, sample))

    def receive(self, seconds: float) -> News | None:
        """None if the time runs out. Raises `EOFError` if the process has died."""
        while self._channel.poll(seconds):
            if events := self._channel.receive():
                compiled = {each.key: each for each in events if isinstance(each, Compiled)}
                return News(compiled, next((e for e in events if isinstance(e, Masks)), None))
        return None


def _stop(child: Process, channel: Channel[Event], masks: SharedRows, parent_pid: int) -> None:
    masks.close()
    if os.getpid() == parent_pid:
        child.kill()
        channel.close()
        child.wait()
