"""The memory profiler, which also counts what torch's allocator cannot see."""

from collections.abc import Callable

import torch

from ferrule.backend import Setup, available_host_bytes

from ._gpu.memory import DeviceMemory, graph_bytes

_MAX_LIBRARY_BYTES = 2**30  # growth beyond this is taken for another process's


def warm_up_bytes(setup: Setup, peak_bytes: int) -> int:
    """The run before each capture keeps temporaries of its own, beside those of the graphs."""
    return 2 * graph_bytes(setup, peak_bytes)


class HipMemory(DeviceMemory):
    def __init__(
        self, setup: Setup, foreign_bytes: int, num_sharers: int, *, is_integrated: bool
    ) -> None:
        super().__init__(setup, foreign_bytes, num_sharers)
        self._is_integrated = is_integrated
        self._library_bytes = 0

    def peak_bytes(self, run: Callable[[], None]) -> int:
        """The first step loads rocBLAS's and hipBLASLt's kernels, and makes scratch. Those stay."""
        before = self._unseen_bytes()
        peak = super().peak_bytes(run)
        self._library_bytes += min(max(self._unseen_bytes() - before, 0), _MAX_LIBRARY_BYTES)
        return peak

    def free_bytes(self) -> int:
        free = super().free_bytes() - self._library_bytes
        if self._is_integrated:  # the driver does not count what the host has taken
            return min(free, self._share(available_host_bytes()))
        return free

    def reserve_bytes(self) -> int:
        return warm_up_bytes(self.setup, self._peak_bytes)

    def _unseen_bytes(self) -> int:
        held = self._held_bytes()
        free, total = torch.cuda.mem_get_info(self.setup.device)
        return total - free - held
