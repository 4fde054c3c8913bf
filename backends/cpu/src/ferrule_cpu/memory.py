"""Memory that costs nothing until it is used, and how much of it the KV cache may have."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ferrule.backend import Buffers, Memory, Setup

from . import _native

_TRIM_BYTES = 32 << 20


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, *, huge_pages: bool) -> Tensor:
    """Huge pages suit a tensor that fills from its start. In any other, a write costs 2 MiB."""
    mapping = _native.zeros(math.prod(shape) * dtype.itemsize, huge_pages)
    return torch.from_numpy(mapping).view(dtype).view(shape)


class HeapTrimmer:
    """Has the allocator give back what loading has freed: it keeps the holes between weights."""

    def __init__(self) -> None:
        self._untrimmed_bytes = 0

    def count(self, num_bytes: int) -> None:
        self._untrimmed_bytes += num_bytes
        if self._untrimmed_bytes > _TRIM_BYTES:
            _native.trim_heap()
            self._untrimmed_bytes = 0


class LazyBuffers(Buffers):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._trimmer = HeapTrimmer()

    def put(self, name: str, tensor: Tensor) -> Tensor:
        self._trimmer.count(tensor.nbytes)
        return super().put(name, tensor)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return lazy_zeros(shape, dtype, huge_pages=False)


class CpuMemory(Memory):
    def __init__(self, setup: Setup, machine: _native.Machine, step_bytes: int | None) -> None:
        """`step_bytes` is the largest step's need, or None if PyTorch runs some of the model."""
        super().__init__(setup)
        self._machine, self._step_bytes = machine, step_bytes

    def peak_bytes(self, run: Callable[[], None]) -> int:
        """Only PyTorch's temporaries need a run, and their sizes do not need the native sums."""
        if self._step_bytes is not None:
            return self._step_bytes
        self._machine.is_dry = True
        try:
            return super().peak_bytes(run) + self._machine.dry_bytes
        finally:
            self._machine.is_dry = False

    def reserve_bytes(self) -> int:
        """Half of what the step leaves.

        Cached prefixes fill any cache in time, and the host's memory is not the engine's alone.
        This also covers the sampler's tables, which only rows with a bias or penalties touch.
        """
        return self.planned_reserve_bytes(self.free_bytes(), self._step_bytes or 0)

    def planned_reserve_bytes(self, free_bytes: int, peak_bytes: int) -> int:
        return max(free_bytes - peak_bytes, 0) // 2
