from typing import Any

import torch
from torch import nn

from ferrule.backend import (
    Attention,
    Backend,
    Buffers,
    Collectives,
    DraftCost,
    Graph,
    JoinedLinear,
    Linear,
    Memory,
    Norm,
    Options,
    Sampler,
    Setup,
    Transfers,
)

from . import _native, host
from .attention import CpuAttention
from .memory import CpuMemory, LazyBuffers
from .packer import NATIVE_FORMATS, Packer
from .programs import NativeGraph, NativeLayer
from .rules import HANDLED, select_kernels
from .sampler import CpuSampler
from .transfers import CpuTransfers


class CpuCollectives(Collectives):
    sums_in_rank_order = True  # as logits here never depend on the batch


class CpuBackend(Backend):
    device = torch.device("cpu")
    weight_formats = frozenset({"dense", *NATIVE_FORMATS})
    features = Backend.features | {
        "deterministic",
        "expert_parallel",
        "images",
        "bidirectional_images",
        "parallel",
        "lora",
        "host_cache",
        "recurrent",
    }
    block_sizes = (16, 32, 64, 128)
    option_names = frozenset({"quantize_activations"})
    max_num_batched_tokens = 4096
    max_num_seqs = 256
    draft_cost = DraftCost(fixed=0.1, per_token=0.25)
    draft_head_format = "q4_0"
    selects_rows_early = True
    rebuilds_cheaply = True
    features |= {"pooling", "weight_updates", "sleep", "processed_logprobs"}
    features |= {"attention_sinks", "chunked_attention", "latent_attention"}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        quantize = options.backend_options.get("quantize_activations", True)
        if not isinstance(quantize, bool):
            raise ValueError(
                f"backend_options: quantize_activations must be true or false, not {quantize!r}"
            )
        num_threads = host.num_threads(options.placement.num_local_workers)
        self._machine = _native.Machine(host.instruction_set(), num_threads, quantize)
        self._packer = Packer(self._machine)
        self._step_bytes: int | None = None

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Graph):
            return self._lower_graph(module, setup)
        if type(module) not in (Linear, JoinedLinear, Norm) or HANDLED.refusal(module):
            return module
        spec: Any = module.spec
        if isinstance(module, Norm):
            return NativeLayer(module, (len(module.weight), len(module.weight)), self._packer)
        return NativeLayer(module, (spec.in_features, spec.out_features), self._packer)

    def _lower_graph(self, graph: Graph, setup: Setup) -> Graph:
        kernels = select_kernels(graph)
        if self.options.deterministic:
            kernels.check_deterministic()
        if all(node.kernel for node in kernels.nodes):
            self._packer.own(node.op for node in graph.nodes)
        lowered = NativeGraph(kernels, setup, self._packer)
        self._step_bytes = lowered.peak_bytes
        _native.trim_heap()
        return lowered

    def buffers(self) -> Buffers:
        return LazyBuffers(self.device)

    def attention(self, setup: Setup) -> Attention:
        return CpuAttention(setup, self._machine)

    def memory(self, setup: Setup) -> Memory:
        return CpuMemory(setup, self._machine, self._step_bytes)

    def sampler(self, setup: Setup) -> Sampler:
        return CpuSampler(setup, self._machine)

    def transfers(self, setup: Setup) -> Transfers:
        return CpuTransfers(setup)

    def collectives(self, setup: Setup) -> Collectives:
        return CpuCollectives(setup)

    def close(self) -> None:
        self._machine.close()
