"""Taking back a part of a draft in recurrent layers, whose states cannot be cut short.

A step with a draft leaves the states as they were, and keeps what it fed the recurrent ops. Those
ops alone then run again, on the tokens that were accepted.
"""

from itertools import accumulate, groupby, pairwise

from ferrule.backend import (
    CausalConv,
    Concat,
    GatedDelta,
    Graph,
    Node,
    SelectRows,
    Split,
    SplitSpec,
    SSMScan,
    Value,
)
from ferrule.backend.graph.editor import Editor


def keep_mixer_inputs(editor: Editor) -> Graph:
    """Add the output "mixer_inputs", and return the graph that takes them as its "embeddings"."""
    mixers = [node for node in editor.nodes if node.is_a(CausalConv, GatedDelta, SSMScan)]
    made = [node.output for node in mixers]
    fed: list[Value] = []
    kept: list[Value] = []
    for layer, run in groupby(mixers, lambda node: node.layer):
        nodes = list(run)
        own = dict.fromkeys(x for node in nodes for x in node.inputs if x.width and x not in made)
        *joining, joined = _side_by_side(list(own), layer)
        fed, kept = [*fed, *own], [*kept, Value(joined.width, "logits")]
        select = Node(SelectRows(), (joined, editor.input("logit_indices")), (kept[-1],), "", layer)
        editor.insert_after(nodes[-1], *joining, select)
    *joining, editor.outputs["mixer_inputs"] = _side_by_side(kept, None)
    editor.insert_after(editor.nodes[-1], *joining)
    return _replay(editor, mixers, fed)


def _side_by_side(parts: list[Value], layer: int | None) -> tuple[Value] | tuple[Node, Value]:
    if len(parts) == 1:
        return (parts[0],)
    whole = Value(sum(part.width for part in parts), parts[0].rows)
    return Node(Concat(), tuple(parts), (whole,), layer=layer), whole


def _replay(editor: Editor, mixers: list[Node], fed: list[Value]) -> Graph:
    columns = tuple(pairwise(accumulate((value.width for value in fed), initial=0)))
    whole = Value(columns[-1][1])
    nodes = [Node(Split(SplitSpec(columns=columns)), (whole,), tuple(fed))]
    nodes += (Node(node.op, node.inputs, node.outputs, node.name, node.layer) for node in mixers)
    read = {value for node in mixers for value in node.inputs}
    ends = [node.output for node in mixers if node.output not in read]
    return Graph(
        nodes,
        inputs={"embeddings": whole, "state_table": editor.input("state_table")},
        state=editor.state,
        outputs={f"mixed.{index}": value for index, value in enumerate(ends)},  # so they must run
        weights=editor.weights,
    )
