"""For `ferrule plan` and `ferrule explain`: the kernels are chosen, and the references run."""

from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from ferrule.backend import (
    Attention,
    AttentionSpec,
    Batch,
    CausalConv,
    GatedDelta,
    Graph,
    Layout,
    Node,
    Options,
    Plan,
    Sampler,
    Setup,
    SSMScan,
)

from .attention import CpuAttention, native_plan
from .backend import CpuBackend
from .rules import select_kernels


class PlannedBackend(CpuBackend):
    def __init__(self, options: Options, memory_bytes: int) -> None:
        super().__init__(options)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        return _PlannedGraph(module) if isinstance(module, Graph) else module

    def attention(self, setup: Setup) -> Attention:
        return _PlannedAttention(setup)

    def sampler(self, setup: Setup) -> Sampler:
        return Sampler(setup)


class _PlannedAttention(Attention):
    """The kernel reads the cache in place, where the default would gather whole contexts."""

    overlays_caches = CpuAttention.overlays_caches

    def plan(self, layout: Layout) -> Plan:
        return native_plan(layout)

    def attend_with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: Batch,
        sinks: Tensor | None,
    ) -> Tensor:
        return _output(spec.num_heads * (spec.cache.latent_dim or spec.head_dim), query)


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
