import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ferrule.backend import (
    Attention,
    Backend,
    Block,
    Collectives,
    Graphs,
    Memory,
    Options,
    Sampler,
    Setup,
    Transfers,
)

from .attention import FlatAttention
from .bridge import Bridge
from .graphs import Recipes
from .regions import Layer, RegionSampler, fuse
from .settings import OPTION_NAMES, Settings, read_settings


class HpuBackend(Backend):
    device = torch.device("hpu")
    dtypes = (torch.bfloat16, torch.float32)  # the bridge has no SiLU in float16
    features = Backend.features | {"parallel"}
    block_sizes = (128,)
    option_names = OPTION_NAMES
    loads_on_host = True

    def __init__(self, options: Options, bridge: Bridge | None = None) -> None:
        super().__init__(options)
        self._settings = read_settings(options.backend_options, os.environ)
        self._bridge = bridge or Bridge()
        self._bridge.start(options.placement.device_index)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Block):
            return Layer(module, setup, self._bridge)
        return fuse(module, self._bridge)

    def attention(self, setup: Setup) -> Attention:
        return FlatAttention(setup, self._settings, self._bridge)

    def graphs(self, setup: Setup) -> Graphs:
        return Recipes(setup, self._settings, self._bridge, self.memory(setup).reserve_bytes())

    def memory(self, setup: Setup) -> Memory:
        return _PoolMemory(setup, self._settings, self._bridge)

    def sampler(self, setup: Setup) -> Sampler:
        return RegionSampler(setup, self._bridge)

    def transfers(self, setup: Setup) -> Transfers:
        return _Transfers(setup)

    def collectives(self, setup: Setup) -> Collectives:
        return _Hccl(setup, self._bridge)

    def close(self) -> None:
        self._bridge.wait()


class _PoolMemory(Memory):
    """The memory profiler, on the statistics of the bridge's one pool."""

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


class _Hccl(Collectives):
    """In lazy mode a collective is launched between two graphs, and an HPU graph replays it."""

    process_group = "hccl"

    def __init__(self, setup: Setup, bridge: Bridge) -> None:
        bridge.register_hccl()
        super().__init__(setup)
        self._bridge = bridge

    def all_reduce(self, x: Tensor) -> Tensor:
        self._bridge.mark_step()
        return super().all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        self._bridge.mark_step()
        return super().all_gather(x)


class _Transfers(Transfers):
    can_bitcast = False  # a lazy graph lowers `view(dtype)` as it does a reshape
