"""Starting a Python process that ends when this one does, and telling why one has ended."""

import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress

Process = subprocess.Popen[bytes]


def start_module(
    module: str, *arguments: int, descriptors: Iterable[int], env: Mapping[str, str] | None = None
) -> Process:
    """It finds the packages that this process does, and never runs the user's script."""
    theirs, ours = os.pipe()
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            pass_fds=[*descriptors, theirs],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **(env or {})},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        _kill_on_hang_up(theirs, process.pid)
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    weakref.finalize(process, os.close, ours).atexit = False
    return process


def _kill_on_hang_up(pipe: int, pid: int) -> None:
    """The kernel ends the child when this process is gone, even while a library holds its GIL.

    `PR_SET_PDEATHSIG` would do so when the thread that started it ends.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # a sandbox may lack it, and the child watches its parent too
            fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def keep_from_forks(connection: socket.socket) -> socket.socket:
    """A library's fork, such as a compiler's pool, would hold it open and hide this one's death."""
    os.register_at_fork(after_in_child=connection.close)
    return connection


def describe_end(process: Process) -> str:
    """For when it has hung up without a word."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.5)
    status = process.returncode
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL: is the machine out of memory?)"
    if status is not None and status < 0:
        return f"died ({signal.strsignal(-status)})"
    return "exited" + ("" if status is None else f" with status {status}")
