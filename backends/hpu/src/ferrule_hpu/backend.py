import os

import torch
from torch import nn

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
from .collectives import Hccl
from .graphs import Recipes
from .memory import PoolMemory
from .regions import Layer, RegionSampler, fuse
from .settings import OPTION_NAMES, read_settings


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
        return PoolMemory(setup, self._settings, self._bridge)

    def sampler(self, setup: Setup) -> Sampler:
        return RegionSampler(setup, self._bridge)

    def transfers(self, setup: Setup) -> Transfers:
        return _Transfers(setup)

    def collectives(self, setup: Setup) -> Collectives:
        return Hccl(setup, self._bridge)

    def close(self) -> None:
        self._bridge.wait()


class _Transfers(Transfers):
    can_bitcast = False  # a lazy graph lowers `view(dtype)` as it does a reshape
