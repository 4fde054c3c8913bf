"""Rows of bytes that two processes both see, for what would cost too much to send on every step."""

import mmap
import os
import tempfile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray


class SharedRows:
    """It grows as needed. The two take turns, which they tell each other of by other means."""

    def __init__(self, row_bytes: int, descriptor: int | None = None) -> None:
        """The other process passes the `fileno` that it has inherited."""
        self._file = _nameless_file() if descriptor is None else os.fdopen(descriptor, "r+b")
        self._rows = np.empty((0, row_bytes), np.uint8)

    def fileno(self) -> int:
        return self._file.fileno()

    def first(self, count: int) -> NDArray[np.uint8]:
        if count > len(self._rows):
            row_bytes = self._rows.shape[1]
            size = row_bytes << (count - 1).bit_length()
            if os.fstat(self.fileno()).st_size < size:
                self._file.truncate(size)
            pages = mmap.mmap(self.fileno(), size)
            self._rows = np.frombuffer(pages, np.uint8).reshape(-1, row_bytes)
        return self._rows[:count]

    def close(self) -> None:
        """Rows that were handed out stay readable."""
        self._file.close()
        self._rows = self._rows[:0].copy()


def _nameless_file() -> BinaryIO:
    """Not in /dev/shm, which is small in a container."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("ferrule"), "r+b")
    return tempfile.TemporaryFile()
