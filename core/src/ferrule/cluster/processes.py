"""The ends of a process: hiding no death, and telling its cause."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from ferrule.engine.processes import Process, start_module

__all__ = ["Process", "describe_end", "keep_from_forks", "start_module"]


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
