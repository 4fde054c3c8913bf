"""Pipeline parallelism: keeping one stage's layers."""

from itertools import accumulate, pairwise

from ferrule.backend import Concat, Graph, Node, Split, SplitSpec, Value

from ..partition import Partition


def keep_stage(graph: Graph, partition: Partition) -> Graph:
    """All values that cross a cut go to the next stage side by side, in one tensor."""
    place, layers, nodes = partition.placement, partition.layers, graph.nodes
    is_first, is_last = place.stage == 0, place.stage == place.num_stages - 1

    def start_of(layer: int) -> int:
        return next(i for i, node in enumerate(nodes) if node.layer == layer)

    def crossing(cut: int) -> tuple[Value, ...]:
        read = {value for node in nodes[cut:] for value in node.inputs}
        return tuple(value for node in nodes[:cut] for value in node.outputs if value in read)

    start = 0 if is_first else start_of(layers.start)
    stop = len(nodes) if is_last else start_of(layers.stop)
    kept, outputs = list(nodes[start:stop]), graph.outputs
    wanted = {value for node in kept for value in node.inputs}
    inputs = {name: value for name, value in graph.inputs.items() if value in wanted}
    if not is_first:
        parts = crossing(start)
        inputs["embeddings"] = whole = _joined(parts)
        if len(parts) > 1:
            columns = tuple(pairwise(accumulate((part.width for part in parts), initial=0)))
            kept.insert(0, Node(Split(SplitSpec(columns=columns)), (whole,), parts))
    if not is_last:
        parts = crossing(stop)
        outputs = {"hidden": (whole := _joined(parts))}
        if len(parts) > 1:
            kept.append(Node(Concat(), parts, (whole,)))
    return Graph(kept, inputs=inputs, state=graph.state, outputs=outputs)


def _joined(parts: tuple[Value, ...]) -> Value:
    return parts[0] if len(parts) == 1 else Value(sum(part.width for part in parts))
