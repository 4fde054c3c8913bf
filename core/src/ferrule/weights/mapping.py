"""Tensors that are views of a file, and take memory only for as long as they are needed."""

import mmap
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_SLAB_BYTES = 32 << 20
_FAULT_BYTES = 2 << 20  # reading a byte may map so many around it, of tensors that have gone

_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
"""For the address of each view, the mapping that it lies in."""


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
        weakref.finalize(array, _release, self._pages, offset, num_bytes).atexit = False
        _mappings[array.ctypes.data] = self._pages
        return torch.from_numpy(array)


def copy_rows(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`. If that is a view of a file, its pages go back as they are copied."""
    if source.untyped_storage().data_ptr() not in _mappings or not source.numel():
        target.copy_(source)
        return
    # A transposed view has a little of every row on each page, so it goes in one piece.
    step = max(_SLAB_BYTES // source[0].nbytes, 1) if source.stride(-1) == 1 else len(source)
    for rows, stored in zip(target.split(step), source.split(step), strict=True):
        rows.copy_(stored)
        release_pages(source)


def release_pages(tensor: Tensor) -> None:
    """If it is a view of a file, give back the pages of the whole tensor that it is cut from."""
    storage = tensor.untyped_storage()
    if (pages := _mappings.get(storage.data_ptr())) is not None:
        offset = storage.data_ptr() - np.frombuffer(pages, np.uint8).ctypes.data
        _release(pages, offset, storage.nbytes())


def _release(pages: mmap.mmap, offset: int, num_bytes: int) -> None:
    """Whoever reads them again gets them from the file."""
    start = offset - offset % _FAULT_BYTES
    length = -(-(offset + num_bytes - start) // _FAULT_BYTES) * _FAULT_BYTES
    pages.madvise(mmap.MADV_DONTNEED, start, length)
