"""The memory profiler, on the statistics of torch's allocator."""

from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch

from ferrule.backend import Memory, Setup

_MARGIN_BYTES = 2**30  # left free when others hold so much that our share is not to be had
_GRAPH_BYTES = 2**28  # the driver's own copies of the graphs, and kernels that load late
_MAX_POOL_BYTES = 2**30

_step_bytes: "WeakKeyDictionary[DeviceMemory, int]" = WeakKeyDictionary()
"""What the largest step takes, for each engine that is running in this process."""


def release_spare_memory(device: torch.device) -> None:
    """Give the driver back the allocator's free memory, but for what running engines' steps need.

    That stays in the allocator as one segment, where no other process can take it.
    """
    torch.get_device_module(device).empty_cache()
    with suppress(torch.OutOfMemoryError):  # the user chose a cache too large, and was warned
        torch.empty(_all_step_bytes(device), dtype=torch.uint8, device=device)


def _all_step_bytes(device: torch.device) -> int:
    return sum(size for memory, size in _step_bytes.items() if memory.setup.device == device)


def graph_bytes(setup: Setup, peak_bytes: int) -> int:
    """The graphs share one pool of temporaries, and none is larger than the profiled step."""
    return 0 if setup.options.enforce_eager else _GRAPH_BYTES + min(peak_bytes, _MAX_POOL_BYTES)


class DeviceMemory(Memory):
    def __init__(self, setup: Setup, foreign_bytes: int, num_sharers: int = 1) -> None:
        """`foreign_bytes` is what this process held before the engine started."""
        super().__init__(setup)
        self._gpu = torch.get_device_module(setup.device)
        self._foreign_bytes, self._peak_bytes = foreign_bytes, 0
        self._num_sharers = num_sharers  # the engine's workers on this card

    def peak_bytes(self, run: Callable[[], None]) -> int:
        before = self._held_bytes()
        self._gpu.reset_peak_memory_stats(self.setup.device)
        run()
        self._peak_bytes = self._gpu.max_memory_reserved(self.setup.device) - before
        return self._peak_bytes

    def free_bytes(self) -> int:
        held = max(self._held_bytes() - self._foreign_bytes, 0)
        free, total = self._gpu.mem_get_info(self.setup.device)
        free -= _all_step_bytes(self.setup.device)
        return min(self._share(total) - held, (free - _MARGIN_BYTES) // self._num_sharers)

    def reserve_bytes(self) -> int:
        return graph_bytes(self.setup, self._peak_bytes)

    def hold(self, extra_bytes: int) -> None:
        """Warm-up has run the largest step, whose memory the allocator still has."""
        warmed = self._gpu.memory_reserved(self.setup.device)
        _step_bytes[self] = warmed - self._held_bytes() + extra_bytes
        release_spare_memory(self.setup.device)

    def _share(self, total_bytes: int) -> int:
        return int(total_bytes * self.setup.options.memory_utilization) // self._num_sharers

    def _held_bytes(self) -> int:
        self._gpu.synchronize(self.setup.device)
        self._gpu.empty_cache()
        return self._gpu.memory_reserved(self.setup.device)
