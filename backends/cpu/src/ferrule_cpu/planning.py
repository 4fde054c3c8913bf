"""For `ferrule plan` and `ferrule explain`: the kernels are chosen, and the references run."""

from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from ferrule.backend import (
    Attention,
    Batch,
    CausalConv,
    GatedDelta,
    Graph,
    Node,
    Options,
    Sampler,
    Setup,
    SSMScan,
)

from .attention import CpuAttention
from .backend import CpuBackend
from .rules import select_kernels


class PlannedBackend(CpuBackend):
    def __init__(self, options: Options, memory_bytes: int) -> None:
        super().__init__(options)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        return _PlannedGraph(module) if isinstance(module, Graph) else module

    def attention(self, setup: Setup) -> Attention:
        attention = Attention(setup)
        attention.overlays_caches = CpuAttention.overlays_caches
        return attention

    def sampler(self, setup: Setup) -> Sampler:
        return Sampler(setup)


class _PlannedGraph(Graph):
    def __init__(self, graph: Graph) -> None:
        super().__init__(select_kernels(graph).nodes, **graph.signature)
        self._references = graph.with_nodes(map(_sized, graph.nodes))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self._references(batch)


def _sized(node: Node) -> Node:
    """A recurrent kernel makes nothing but its output, and its reference walks through tokens."""
    if not node.is_a(CausalConv, GatedDelta, SSMScan):
        return node
    return replace(node, op=partial(_output, node.output.width))


def _output(width: int, x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(len(x), width)
