"""What `Fusion` finds for a backend's rules, and what it keeps from them."""

from dataclasses import fields

import pytest
import torch
from torch.testing import assert_close

from ferrule import backend as fb
from tests.cpu.parts import Contexts
from tests.graph import blocks
from tests.graph.blocks import Stack
from tests.graph.ranks import Portable, load


def covering(graph, **changes):
    """Every field of every op, but for `changes`, by the names of ops' classes."""
    known = {
        type(node.op): fb.Fields(*(field.name for field in fields(node.op.spec)))
        for node in graph.nodes
    }
    changed = {kind: changes.get(kind.__name__, each) for kind, each in known.items()}
    return fb.Coverage({kind: each for kind, each in changed.items() if each})


def fusion_of(block, slots=0, **changes):
    graph = load(Stack(block, 1), Portable(fb.Options(num_adapter_slots=slots)))[0].graph
    return fb.Fusion(graph, covering(graph, **changes))


def named(fusion, name):
    return next(node for node in fusion.nodes if node.name == f"layers.0.{name}")


def kinds(nodes):
    return " ".join(work.kind for node in nodes for work in node.work)


def test_each_op_that_is_left_says_why():
    fusion = fusion_of(blocks.opaque_ops, Add=None, Norm=fb.Fields("size", "eps", kind=["layer"]))
    for node in fusion.open(fb.Linear, fb.Add, fb.Norm, fb.Opaque):
        fusion.fuse("matmul", node.op, [node])
    reasons = {node.work[0].kind: node.kernel or node.refusal for node in fusion.graph().nodes}
    assert [reasons[kind] for kind in ("Linear", "Add", "Norm", "Opaque", "Attend")] == [
        "matmul",
        "the backend has no kernel for it",
        "no kernel takes kind='rms'",
        "it mixes channels",
        "its kernel runs only together with other ops",
    ]


def test_a_subclass_of_an_op_is_not_covered():
    class Subtract(fb.Add):
        pass

    coverage = fb.Coverage({fb.Add: fb.Fields()})
    assert coverage.refusal(fb.Add()) is None
    assert coverage.refusal(Subtract())


def test_no_rule_meets_an_op_that_is_refused_or_taken():
    fusion = fusion_of(blocks.pre_norm, Activation=fb.Fields("gated", activation=["relu"]))
    up = named(fusion, "gate+up")
    assert fusion.projection(up).nodes == [up]
    norm = fusion.before(up.inputs[0], fb.Norm)
    fusion.fuse("norm", norm.op, [norm])
    assert fusion.before(up.inputs[0], fb.Norm) is None


def test_a_value_that_others_need_is_not_offered_for_fusing():
    fusion = fusion_of(blocks.values_read_twice)
    assert fusion.after(named(fusion, "q").output, fb.Attend, fb.Add) is None
    assert fusion.projection_before(named(fusion, "out").output) is None  # it is added to itself
    assert fusion.projection_before(named(fusion, "down").output).linear is named(fusion, "down")
    assert fusion.before(fusion.outputs["logits"], fb.Elementwise) is None


def test_a_projection_has_its_adapter_and_its_activation():
    fusion = fusion_of(blocks.pre_norm, slots=2)
    projection = fusion.projection(up := named(fusion, "gate+up"))
    assert kinds(projection.nodes) == "Linear Adapt Activation"
    assert projection.inputs == (*up.inputs, fusion.inputs["adapter_slots"])
    assert projection.output is named(fusion, "down").inputs[0]


@pytest.mark.parametrize(
    ("block", "taken", "is_copied"),
    [
        (blocks.pre_norm, "Split Rotary Rotary Attend", False),
        (blocks.fused_matrices, "Split Rotary Rotary Attend", False),
        (blocks.norms_across_heads, "Rotary Rotary Attend", True),
        (blocks.norms_after_the_rotation, "Norm Norm Attend", True),
        (blocks.values_read_twice, "Attend", True),
    ],
)
def test_attention_gets_its_inputs_side_by_side(block, taken, is_copied):
    fusion = fusion_of(block)
    chain = fusion.attention(*fusion.open(fb.Attend))
    assert kinds(chain.nodes) == taken
    assert chain.qkv.width == blocks.Q_SIZE + 2 * blocks.KV_SIZE
    assert fusion.producer(chain.qkv).is_a(fb.Concat) == is_copied


def test_a_kernel_runs_in_place_of_its_ops_and_remembers_them():
    model, setup = load(Stack(blocks.pre_norm, 1), Portable(fb.Options()))

    def logits(graph):
        return graph(Contexts(fb.Attention(setup), 1, model.caches).advance([7]))["logits"]

    expected, fusion, calls = logits(model.graph), fb.Fusion(model.graph, covering(model.graph)), []
    up, _, activation = projection = fusion.projection(named(fusion, "gate+up"))
    fused = fusion.fuse(
        "mlp", lambda x: calls.append(x) or activation.op(up.op(x)), projection.nodes
    )
    graph = fusion.graph()
    assert_close(logits(graph), expected, atol=0, rtol=0)
    assert [x.shape for x in calls] == [torch.Size([7, blocks.WIDTH])]
    assert [(work.kind, work.weight_bytes) for work in fused.work] == [
        ("Linear", 140 * blocks.WIDTH * 4),
        ("Activation", 0),
    ]
    assert "= mlp(%11)  layers.0.gate+up  in_features=40 out_features=140" in str(graph)
