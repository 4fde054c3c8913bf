"""Tensors that are views of a file, and take memory only for as long as they are held."""

import mmap
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


class MappedFile:
    """Pages that were read stay in a process until it unmaps them, beside the copy that it made.

    So each view gives its own pages back when the last tensor that shares it is dropped.
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:  # a private mapping, as torch has no read-only tensors
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def view(self, offset: int, num_bytes: int) -> Tensor:
        """[num_bytes] uint8, not to be written to."""
        array = np.frombuffer(self._pages, np.uint8, num_bytes, offset)
        start = offset - offset % mmap.PAGESIZE
        release = weakref.finalize(
            array, self._pages.madvise, mmap.MADV_DONTNEED, start, offset + num_bytes - start
        )
        release.atexit = False
        return torch.from_numpy(array)
