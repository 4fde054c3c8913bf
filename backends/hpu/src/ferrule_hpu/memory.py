"""The memory profiler, on the statistics of the bridge's one pool."""

from collections.abc import Callable

from ferrule.backend import Memory, Setup

from .bridge import Bridge
from .settings import Settings


class PoolMemory(Memory):
    def __init__(self, setup: Setup, settings: Settings, bridge: Bridge) -> None:
        super().__init__(setup)
        self._bridge = bridge
        self._graph_share = 0 if setup.options.enforce_eager else settings.graph_reserved_mem

    def peak_bytes(self, run: Callable[[], None]) -> int:
        return self._bridge.peak_bytes(run)

    def free_bytes(self) -> int:
        used, total = self._bridge.memory()
        return int(total * self.setup.options.memory_utilization) - used

    def reserve_bytes(self) -> int:
        return self.planned_reserve_bytes(self.free_bytes(), 0)

    def planned_reserve_bytes(self, free_bytes: int, peak_bytes: int) -> int:
        return int(max(free_bytes, 0) * self._graph_share)
