"""Offering a graph to `Backend.lower`: whole, then by layers, then op by op."""

from collections.abc import Callable

from torch import nn

from ..ops.linear import JoinedLinear
from .graph import Graph, Region
from .nodes import Node

Lower = Callable[[nn.Module], nn.Module]


def lower_graph(graph: Graph, lower: Lower) -> Graph:
    if (whole := lower(graph)) is not graph:
        if not isinstance(whole, Graph):
            raise TypeError(
                f"lower returned a {type(whole).__name__} for a Graph; return a Graph, such as "
                "Fusion.graph() gives"
            )
        return whole
    return lower_layers(graph, lower)


def lower_layers(graph: Graph, lower: Lower) -> Graph:
    """Offer `lower` each layer and then each op, as the core does with a graph that is left alone.

    It is for a backend that rewrites the graph first.
    """
    return graph.with_nodes(
        node for region in graph.regions() for node in _lower_region(region, lower)
    )


def lower_op(op: nn.Module, lower: Lower) -> nn.Module:
    if (kernel := lower(op)) is op and isinstance(op, JoinedLinear):
        op.parts = nn.ModuleList(map(lower, op.parts))
    return kernel


def _lower_region(region: Region, lower: Lower) -> tuple[Node, ...]:
    layer = region.nodes[0].layer
    if layer is not None and (kernel := lower(region)) is not region:
        work = tuple(work for node in region.nodes for work in node.work)
        name = type(kernel).__name__
        return (Node(kernel, region.inputs, region.outputs, layer=layer, work=work, kernel=name),)
    region.lower_ops(lambda op: lower_op(op, lower))
    return region.nodes
