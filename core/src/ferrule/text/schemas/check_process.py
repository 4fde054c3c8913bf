"""Schema checks in a process of their own, as one may hold the GIL for seconds.

Each check has a connection and a thread there, so a quick one never queues behind a slow one.
"""

import os
import signal
import socket
import sys
import threading
import weakref
from contextlib import closing, suppress

from ferrule._locks import ForkSafe
from ferrule.ipc.channel import Channel
from ferrule.ipc.processes import Process, start_module

from .check import Check, Verdict, run_check

# A check gives the GIL up for each match of a pattern, and then waits this long behind another.
_SWITCH_SECONDS = 2e-4


class CheckProcess:
    """Any thread may use it. It ends with `close`, its last reference, or its parent."""

    def __init__(self) -> None:
        self._lock = ForkSafe()
        self._child: _Child | None = None

    def start(self) -> "_Child":
        """Start it unless it runs, and do not wait for it."""
        with self._lock:
            if not (self._child and self._child.is_usable):
                self._child = _Child()
            return self._child

    def run(self, check: Check) -> Verdict:
        """As `run_check`. The caller waits, and holds no GIL meanwhile."""
        try:
            ours, theirs = socket.socketpair()
            with closing(Channel[Verdict](ours, Verdict)) as channel:
                with theirs:
                    socket.send_fds(self.start().door, [b"."], [theirs.fileno()])
                channel.send(check)
                return channel.receive(wait=True)[0]
        except (EOFError, OSError) as error:
            return Verdict(f"the process that checks it against its schema failed ({error!r})", 0)

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.stop()


class _Child:
    def __init__(self) -> None:
        self.door, theirs = socket.socketpair()
        self._parent_pid = os.getpid()
        with theirs:
            end, env = theirs.fileno(), {"OPENBLAS_NUM_THREADS": "1"}
            self.process = start_module(__name__, end, descriptors=[end], env=env)
        self.stop = weakref.finalize(self, _stop, self.process, self.door, self._parent_pid)

    @property
    def is_usable(self) -> bool:
        """A fork must start its own."""
        return os.getpid() == self._parent_pid and self.process.poll() is None


def _stop(process: Process, door: socket.socket, parent_pid: int) -> None:
    door.close()
    if os.getpid() == parent_pid:
        process.kill()
        process.wait()


def _answer(connection: socket.socket) -> None:
    with closing(Channel[Check](connection, Check)) as channel, suppress(EOFError):
        channel.send(run_check(channel.receive(wait=True)[0]))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that drains still needs this process
    sys.setswitchinterval(_SWITCH_SECONDS)
    door = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(door, 1, 1)[1]:
        connection = socket.socket(fileno=descriptors[0])
        threading.Thread(target=_answer, args=[connection], daemon=True).start()


if __name__ == "__main__":
    main()
