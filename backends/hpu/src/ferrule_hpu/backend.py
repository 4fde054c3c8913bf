import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ferrule.backend import (
    WEIGHT_FORMATS,
    Attention,
    Backend,
    Buffers,
    Collectives,
    Graph,
    Graphs,
    Linear,
    Memory,
    Options,
    Region,
    Sampler,
    Setup,
    StaticBuffers,
    Transfers,
    chunk_scans,
    lower_layers,
)

from .attention import FlatAttention
from .bridge import Bridge
from .graphs import Recipes
from .kernels import select_kernel
from .regions import CompiledHead, CompiledLayer, CompiledSampler
from .settings import OPTION_NAMES, Settings, read_settings


class HpuBackend(Backend):
    device = torch.device("hpu")
    dtypes = (torch.bfloat16, torch.float32)  # the bridge has no SiLU in float16
    weight_formats = Backend.weight_formats | {*WEIGHT_FORMATS}
    features = Backend.features | {"parallel", "lora", "pooling", "recurrent"}
    features |= {"weight_updates", "processed_logprobs"}
    features |= {"attention_sinks", "chunked_attention", "latent_attention"}
    block_sizes = (128,)
    option_names = OPTION_NAMES
    loads_on_host = True
    pads_pooling = True

    def __init__(self, options: Options, bridge: Bridge | None = None) -> None:
        super().__init__(options)
        self._settings = read_settings(options.backend_options, os.environ)
        if self._settings.dequantize:
            self.weight_formats = Backend.weight_formats
        self._bridge = bridge or Bridge()
        self._bridge.start(options.placement.device_index)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Graph):
            return lower_layers(chunk_scans(module), partial(self.lower, setup=setup))
        if isinstance(module, Region):
            module.lower_ops(lambda op: select_kernel(op, self._bridge))
            return CompiledLayer(module, setup, self._bridge)
        if type(module) is Linear and module.weight.format in WEIGHT_FORMATS:
            return CompiledHead(module, setup, self._bridge)
        return select_kernel(module, self._bridge)

    def buffers(self) -> Buffers:
        return _Buffers(self.device, self._bridge)

    def attention(self, setup: Setup) -> Attention:
        return FlatAttention(setup, self._settings, self._bridge)

    def graphs(self, setup: Setup) -> Graphs:
        return Recipes(setup, self._settings, self._bridge, self.memory(setup).reserve_bytes())

    def memory(self, setup: Setup) -> Memory:
        return _PoolMemory(setup, self._settings, self._bridge)

    def sampler(self, setup: Setup) -> Sampler:
        return CompiledSampler(setup, self._bridge)

    def transfers(self, setup: Setup) -> Transfers:
        return _Transfers(setup)

    def collectives(self, setup: Setup) -> Collectives:
        return _Hccl(setup, self._bridge)

    def close(self) -> None:
        self._bridge.wait()


class _Buffers(StaticBuffers):
    def __init__(self, device: torch.device, bridge: Bridge) -> None:
        super().__init__(device)
        self._bridge = bridge

    def launch(self) -> None:
        self._bridge.mark_step()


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
