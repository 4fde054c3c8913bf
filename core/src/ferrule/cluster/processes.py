"""Python processes that this one starts, and how they ended."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress

Process = subprocess.Popen[bytes]


def start_module(
    module: str, *arguments: int, descriptors: Iterable[int], env: Mapping[str, str] | None = None
) -> Process:
    """It finds the packages that this process does, and never runs the user's script."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=list(descriptors),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **(env or {})},
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )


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
