"""What a `forward` may not do is an error that names its line."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F

from ferrule.backend import Elementwise, ExpertMLPSpec, NormSpec
from ferrule.models import Llama
from ferrule.weights.checkpoint import ShapesOnly
from tests.graph import blocks
from tests.graph.blocks import ROTARY, Stack

EXPERTS = ExpertMLPSpec(
    num_experts=4, num_active=2, hidden_size=40, inner_size=8, activation="silu"
)
MISTAKES = {
    "torch's tanh is outside": lambda layer, x: torch.tanh(x),
    "torch's silu is outside": lambda layer, x: F.silu(x),
    "torch's cat is outside": lambda layer, x: torch.cat([x, x]),
    "torch's mul is outside": lambda layer, x: torch.ones(40).mul(x),
    "a Tensor in place of a number": lambda layer, x: x * torch.ones(40),
    "a list in place of a number": lambda layer, x: x + [1.0],  # noqa: RUF005
    "a Traced in place of a number": lambda layer, x: x / x,
    "Tensor.mean is outside": lambda layer, x: x.mean(-1),
    "Tensor.shape is outside": lambda layer, x: x / x.shape[1],
    "indexing": lambda layer, x: x[:, :8],
    "reading a value": lambda layer, x: x if x else -x,
    "counting the tokens": lambda layer, x: x / len(x),
    "a comparison is": lambda layer, x: x * (x > 0),
    "a comparison": lambda layer, x: x * (x != 0),
    "a power": lambda layer, x: x**2,
    "'mish' is no activation; use one of silu": lambda layer, x: x.activate("mish"),
    "widths of 40 and 8 do not match": lambda layer, x: x + layer.linear(x, "a", 8),
    "widths of 40 and 2 do not match": lambda layer, x: layer.linear(x, "a", 2) * x,
    "40 columns cannot be split into [8, 8]": lambda layer, x: x.split(8, 8),
    "range(0, 40, 2) is no run of the 40 columns": lambda layer, x: x.columns(range(0, 40, 2)),
    "range(30, 50) is no run": lambda layer, x: x.columns(range(30, 50)),
    "layers.0.n takes a Traced, not None": lambda layer, x: layer.norm("n", RMS_OF_7)(None),
    "layers.0.a takes 9 channels, not 40": lambda at, x: at.matmul(x, at.matrix("a", 8, 9)),
    "layers.0.n takes 7 channels, not 40": lambda at, x: at.norm("n", RMS_OF_7)(x),
    "9 channels are not whole heads of 8": lambda at, x: at.rotate(at.linear(x, "a", 9), ROTARY),
    "widths of [48, 16, 16], not [40, 40, 40]": lambda at, x: at.attend(x, x, x, ATTENTION),
    "widths of [40, 4], not [40, 40]": lambda layer, x: layer.experts(x, x, EXPERTS, []),
    "has 3 matrices, not 2": lambda at, x: at.experts(x, x.split(4, 36)[0], EXPERTS, [(x, x)]),
    "positions can only be embedded": lambda layer, x: layer.positions * 2,
    "only token ids and positions": lambda layer, x: layer.embed(x, layer.matrix("a", 8, 9)),
}
RMS_OF_7 = NormSpec(kind="rms", size=7, eps=1e-5)
ATTENTION = Stack(blocks.pre_norm).outline.attention[0].spec


@pytest.mark.parametrize("problem", MISTAKES)
def test_a_mistake_is_named_with_its_line(problem):
    mistake = MISTAKES[problem]
    (source,), line = inspect.getsourcelines(mistake)
    place = f"{__file__}:{line}: `{source.strip()}`: "
    with pytest.raises(ValueError, match=f"^{re.escape(place)}.*{re.escape(problem)}"):
        Stack(lambda layer, x, _: mistake(layer, x)).record(ShapesOnly(), torch.float32)


def test_attention_needs_a_layer():
    class Flat(Stack):
        def forward(self, load, token_ids):
            return blocks.attention(load, load.embed(token_ids, load.matrix("embed", 9, 40)))

    with pytest.raises(ValueError, match=r"blocks.py:\d+: .* inside a loop over `Loader.layers`"):
        Flat(None).record(ShapesOnly(), torch.float32)


def test_a_method_that_would_never_be_called_is_refused():
    with pytest.raises(TypeError, match=r"Old\.build_mlp would never be called.*changelog"):
        type("Old", (Llama,), {"build_mlp": lambda *_: None})


def test_arithmetic_that_changes_nothing_records_nothing():
    nodes = Stack(lambda layer, x, _: (1 * x + 0).soft_cap(None).clamp() / 1).outline.nodes
    assert [node for node in nodes if node.layer is not None] == []


def test_only_the_logits_are_left_in_float32():
    nodes = Stack(blocks.scaled_branches, 1).outline.nodes
    scales = [node.op.spec for node in nodes if node.is_a(Elementwise)]
    assert [spec.gives_float32 for spec in scales] == [False, False, True]
