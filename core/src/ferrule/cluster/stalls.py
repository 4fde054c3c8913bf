"""Telling a worker that is stuck from one that is slow."""

import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

# Of one core. A process that only waits uses far less.
_LEAST_BUSY_SHARE = 0.1


class StallWatch:
    """For another thread than the one that it watches."""

    def __init__(self, thread: threading.Thread) -> None:
        assert thread.ident
        self._ident = thread.ident
        self._stack: list[tuple[str, str, int]] = []
        self._time = self._cpu_seconds = 0.0

    def stall(self) -> str:
        """Where the thread has waited since the last call, or "" if it moved or work was done."""
        stack, last_stack = self._read_stack(), self._stack
        self._stack = stack
        if stack != last_stack:
            self._time = 0.0
            return ""
        last_time, last_cpu_seconds = self._time, self._cpu_seconds
        self._time, self._cpu_seconds = time.monotonic(), _cpu_seconds()
        share = abs(self._cpu_seconds - last_cpu_seconds) / (self._time - last_time)
        function, file, line = stack[0]
        # PyTorch's waits for a device all have this name, and spin.
        if not last_time or (share > _LEAST_BUSY_SHARE and function != "synchronize"):
            return ""
        return f"{function} ({Path(file).name}:{line})"

    def _read_stack(self) -> list[tuple[str, str, int]]:
        """It keeps no frame, whose locals would hold a device's memory."""
        frames = traceback.walk_stack(sys._current_frames()[self._ident])
        return [(frame.f_code.co_name, frame.f_code.co_filename, line) for frame, line in frames]


def _cpu_seconds() -> float:
    """With those of the processes that it has started, such as compilers."""
    seconds, this = 0.0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            used = process.cpu_times()
            seconds += used.user + used.system + used.children_user + used.children_system
    return seconds
