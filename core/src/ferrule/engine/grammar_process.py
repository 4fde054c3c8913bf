"""The process that runs llguidance, as its parent sees it."""

import os
import select
import socket
import subprocess
import sys
import weakref
from dataclasses import replace

from .channel import Channel
from .grammar import Compile, Event, Grammar, Load

_MAIN_MODULE = "ferrule.engine.grammar_main"
# Masks are computed in Rust's threads, which get more stack than the compilation had.
_STACK_BYTES = 2**25


class GrammarProcess:
    """Starting it waits for nothing. It ends with `stop`, the last reference, or its parent."""

    def __init__(self, vocabulary: list[bytes]) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel[Event](ours, Event)
        self._parent_pid = os.getpid()
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "RUST_MIN_STACK": str(_STACK_BYTES),
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", _MAIN_MODULE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | settings,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self.stop = weakref.finalize(self, _stop, self._child, self._channel, self._parent_pid)
        self.send = self._channel.send
        self.send(Load(vocabulary))

    @property
    def is_usable(self) -> bool:
        """A fork must start its own."""
        return os.getpid() == self._parent_pid and self._child.poll() is None

    def compile(self, key: int, grammar: Grammar) -> None:
        self.send(Compile(key, replace(grammar, vocabulary=None)))

    def receive(self, seconds: float) -> list[Event]:
        """Nothing if the time runs out. Raises `EOFError` if the process has died."""
        readable = select.poll()
        readable.register(self._channel, select.POLLIN)
        while readable.poll(seconds * 1000):
            if events := self._channel.receive():
                return events
        return []


def _stop(child: subprocess.Popen[bytes], channel: Channel[Event], parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        child.kill()
        channel.close()
        child.wait()
