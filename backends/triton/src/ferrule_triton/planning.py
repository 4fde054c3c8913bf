"""For `ferrule plan`: the backend's real allocations, with no GPU and no kernel launched."""

from collections.abc import Callable
from typing import Any

import torch

from ferrule.backend import Buckets, Graphs, Memory, Options, Setup

from .backend import TritonBackend
from .chip import Chip, Launcher
from .graphs import shapes
from .memory import graph_bytes

_NUM_CORES = 128  # the count moves only a few megabytes of temporaries

Reserve = Callable[[Setup, int], int]
"""What to keep for warm-up, given the peak of the largest step."""


class PlannedBackend(TritonBackend):
    device = torch.device("meta")

    def __init__(
        self,
        options: Options,
        step_limits: tuple[int, int],
        reserve: Reserve = graph_bytes,
        *,
        captures: bool = True,
        **traits: bool,
    ) -> None:
        super().__init__(options, Chip(num_cores=_NUM_CORES, **traits))
        self.launch, self._reserve = _NoLaunches(self.launch.chip), reserve
        self.max_num_batched_tokens, self.max_num_seqs = step_limits
        self._captures = captures and not options.enforce_eager

    def graphs(self, setup: Setup) -> Graphs:
        return _PlannedGraphs(setup) if self._captures else Graphs(setup)

    def memory(self, setup: Setup) -> Memory:
        return _PlannedMemory(setup, self._reserve) if self._captures else Memory(setup)


class _NoLaunches(Launcher):
    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        pass


class _PlannedGraphs(Graphs):
    def buckets(self) -> Buckets:
        return Buckets(shapes(self.setup), eager=True)


class _PlannedMemory(Memory):
    def __init__(self, setup: Setup, reserve: Reserve) -> None:
        super().__init__(setup)
        self._reserve = reserve

    def planned_reserve_bytes(self, free_bytes: int, peak_bytes: int) -> int:
        return self._reserve(self.setup, peak_bytes)
