"""From a `Pooled` family and its checkpoint to the graph that runs."""

from typing import NamedTuple

import torch

from ferrule.backend import Backend, Graph, Pool, RaggedAttend, Setup
from ferrule.backend.graph.editor import Editor
from ferrule.weights.checkpoint import Checkpoint

from ..model import load_weights, use_rope_switch
from ..partition import Partition
from ..passes.join import join_heads, join_matmuls
from ..passes.select import select_rows
from ..weight_loader import WeightLoader
from .family import Pooled


class PoolingModel(NamedTuple):
    """The graph's one output is "pooled"."""

    graph: Graph
    rope_switch: int | None


def load_pooling_model(
    family: Pooled, checkpoint: Checkpoint, backend: Backend, setup: Setup, show_progress: bool
) -> PoolingModel:
    family.body.check_setup(setup)
    recording = family.record(checkpoint, setup.dtype)
    checkpoint.check_all_taken(but=family.leftovers)
    weights = WeightLoader(backend, setup, Partition(recording, setup.options.placement), None)
    outputs = {"logits": recording.logits}
    editor = Editor(Graph(recording.nodes, inputs=recording.inputs, state={}, outputs=outputs))
    recording.nodes.clear()  # a file's pages go back only when no view of them is left
    editor.drop_unread()
    rope_switch = use_rope_switch(editor, weights.num_positions)

    join_matmuls(editor)
    biases: dict[int, torch.Tensor] = {}  # by identity, as layers share one
    for node in [node for node in editor.nodes if node.is_a(RaggedAttend)]:
        join_heads(editor, node)
        if (bias := node.op.bias) is not None:
            if id(bias) not in biases:
                biases[id(bias)] = weights.tensor("attention.bias", bias, dtype=torch.float32)
            node.op = RaggedAttend(node.op.spec, biases[id(bias)])
    load_weights(editor, weights, None, show_progress)

    for node in editor.nodes:
        if node.is_a(Pool) or any(value.rows == "logits" for value in node.inputs):
            for value in node.outputs:
                value.rows = "logits"
    if family.selects:
        select_rows(editor, early=backend.selects_rows_early)
    editor.outputs = {"pooled": editor.outputs["logits"]}
    return PoolingModel(editor.graph(), rope_switch)
