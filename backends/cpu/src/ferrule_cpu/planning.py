"""For `ferrule plan` and `ferrule explain`: the kernels are chosen, and the references run."""

from torch import Tensor, nn

from ferrule.backend import Attention, Batch, Graph, Options, Sampler, Setup

from .backend import CpuBackend
from .rules import select_kernels


class PlannedBackend(CpuBackend):
    def __init__(self, options: Options, memory_bytes: int) -> None:
        super().__init__(options)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        return _PlannedGraph(module) if isinstance(module, Graph) else module

    def attention(self, setup: Setup) -> Attention:
        return Attention(setup)

    def sampler(self, setup: Setup) -> Sampler:
        return Sampler(setup)


class _PlannedGraph(Graph):
    def __init__(self, graph: Graph) -> None:
        super().__init__(select_kernels(graph).nodes, **graph.signature)
        self._references = graph

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self._references(batch)
