from itertools import pairwise

import torch
from torch import Tensor, nn

from ferrule.backend import (
    Attention,
    Backend,
    Batch,
    Buffers,
    DraftOps,
    Graph,
    Linear,
    Options,
    Sampler,
    Setup,
)

from . import parallel
from .attention import PagedAttention
from .buffers import KernelBuffers
from .chip import Chip, Launcher
from .draft_ops import FusedDraftOps
from .packing import CODINGS
from .parts import KernelLinear
from .rules import COVERAGE, select_kernels
from .sampler import FusedSampler


class TritonBackend(Backend):
    """The parts that are kernels. A vendor's subclass adds graphs, memory and transfers."""

    features = Backend.features | parallel.FEATURES
    features |= {"deterministic", "lora", "pooling", "recurrent"}
    features |= {"weight_updates", "sleep", "processed_logprobs", "overlapped_drafts"}
    features |= {"attention_sinks", "chunked_attention", "latent_attention", "dropped_states"}
    option_names = parallel.OPTION_NAMES
    selects_rows_early = True

    def __init__(self, options: Options, chip: Chip) -> None:
        super().__init__(options)
        self.launch = Launcher(chip)
        if chip.reads_blocks:
            self.weight_formats |= frozenset(CODINGS)
            self.draft_head_format = "q4_0"
        if chip.has_fp8:
            self.weight_formats |= {"fp8"}
        if chip.is_hopper:
            self.features |= {"fp8_cache"}

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Graph):
            is_rounded = setup.options.quantization is not None or "draft_logits" in module.outputs
            blocks = [x for x in module.weights.values() if is_rounded and x.dtype == torch.uint8]
            graph = select_kernels(module, setup, self.launch)
            if setup.options.deterministic:
                graph.check_deterministic()
            lowered = KernelGraph(graph.nodes, **graph.signature)
            lowered.blocks = blocks
            return lowered
        has_blocks = isinstance(module, Linear) and module.weight.format in CODINGS
        if has_blocks and not COVERAGE.refusal(module):
            return KernelLinear(module, setup, self.launch)
        return module

    def buffers(self) -> Buffers:
        return KernelBuffers(self.device)

    def attention(self, setup: Setup) -> Attention:
        return PagedAttention(setup, self.launch)

    def sampler(self, setup: Setup) -> Sampler:
        return FusedSampler(setup, self.launch)

    def draft_ops(self, setup: Setup) -> DraftOps:
        return FusedDraftOps(self.launch)


class KernelGraph(Graph):
    blocks: list[Tensor]
    """The buffers of the weights that were rounded at load: empty now, but updates name them."""

    def profile(self, batch: Batch) -> list[float]:
        """By events between the nodes, so no kernel starts before the last has ended."""
        events: list[torch.Event] = []

        def mark() -> None:
            events.append(torch.Event(batch.positions.device, enable_timing=True))
            events[-1].record()

        # The device is kept busy meanwhile, or it would wait for each launch.
        ballast = batch.positions.new_empty(2**28)
        for _ in range(len(self.nodes) // 2):
            ballast.zero_()
        mark()
        self.run(batch, mark)
        events[-1].synchronize()
        return [start.elapsed_time(stop) / 1e3 for start, stop in pairwise(events)]
