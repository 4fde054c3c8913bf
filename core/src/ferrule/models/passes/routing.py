"""Making each router's choice an output of the graph, for `enable_return_routed_experts`."""

from typing import NamedTuple

from ferrule.backend import Route
from ferrule.backend.graph.editor import Editor


class Routing(NamedTuple):
    """The routers of a model.

    Attributes:
        outputs: For each layer, the name of its experts' shares, or None if it has no router.
    """

    outputs: tuple[str | None, ...]
    num_experts: int
    num_active: int


def expose_shares(editor: Editor, model_name: str) -> Routing:
    """As an output, shares are no longer fused away: each router runs as a kernel of its own."""
    routers = [node for node in editor.nodes if node.is_a(Route)]
    names = {node.layer: f"shares.{node.layer}" for node in routers if node.layer is not None}
    sizes = {(node.output.width, node.op.spec.num_active) for node in routers}
    if len(sizes) != 1 or len(names) < len(routers):
        problem = (
            "has routers unlike a usual mixture's" if routers else "has no router that is known"
        )
        raise ValueError(f"{model_name!r} {problem}; leave out enable_return_routed_experts")
    editor.outputs |= zip(names.values(), (node.output for node in routers), strict=True)
    num_layers = 1 + max(node.layer or 0 for node in editor.nodes)
    return Routing(tuple(map(names.get, range(num_layers))), *sizes.pop())
