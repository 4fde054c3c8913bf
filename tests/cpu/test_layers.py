from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ferrule.backend import Embedding, EmbeddingSpec, Norm, Weight
from ferrule.backend.ops.pointwise import ACTIVATIONS
from tests.cpu import parts

SETUP = parts.make_setup()


@pytest.mark.parametrize(("in_features", "out_features"), [(1, 1), (7, 33), (256, 32), (515, 95)])
def test_matmuls_match_float64_and_ignore_the_batch(backend, dtype, in_features, out_features):
    linear = parts.linear(in_features, out_features, dtype)
    x = torch.randn(261, in_features).bfloat16().float()  # exact in every kernel's operand
    expected = x.double() @ linear.weight.data.double().T + linear.bias.double()
    native = backend.lower(linear, SETUP)
    together = native(x)
    assert_close(together, expected.float())
    for num_rows in [*range(10), 17, 128, 129]:
        assert torch.equal(native(x[5 : 5 + num_rows]), together[5 : 5 + num_rows])


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("size", [1, 15, 64, 577])
def test_norms(backend, kind, size):
    norm, x = parts.norm(kind, size), torch.randn(35, size) * 3 + 2
    expected = norm(x)
    assert_close(backend.lower(norm, SETUP)(x), expected)


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("gated", [False, True])
def test_a_norm_in_groups_is_a_norm_of_each(backend, kind, gated):
    norms, x = [parts.norm(kind, 21) for _ in range(3)], torch.randn(35, 63)
    bias = torch.cat([each.bias for each in norms]) if kind == "layer" else None
    norm = Norm(replace(norms[0].spec, num_groups=3), torch.cat([n.weight for n in norms]), bias)
    function = parts.Function(
        63, lambda x: ((x + 1) * x.activate("silu") if gated else x).apply(norm)
    )
    inputs = ((x + 1) * torch.nn.functional.silu(x) if gated else x).chunk(3, dim=1)
    expected = torch.cat([each(y) for each, y in zip(norms, inputs, strict=True)], dim=1)
    assert_close(function(x), expected)
    assert_close(function.on(backend)(x), expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlps(backend, activation, gated):
    up, down = parts.linear(19, 53 * (1 + gated)), parts.linear(53, 19)
    mlp = parts.Function.of(19, up, parts.activation(activation, gated=gated), down)
    x = torch.randn(11, 19)
    x[0, 0] = torch.nan
    expected = mlp(x)
    assert_close(mlp.on(backend)(x), expected, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("is_fused", [False, True])
def test_activations_over_their_whole_range(backend, activation, is_fused):
    one = parts.linear(1, 1, bias=False)
    one.weight = Weight(torch.ones(1, 1))
    mlp = parts.Function.of(1, *[one] * is_fused, parts.activation(activation))
    x = torch.cat((torch.linspace(-12, 12, 999), torch.tensor([-1e30, -200, -87, 0, 200, 1e30])))
    expected = mlp(x[:, None])
    assert_close(mlp.on(backend)(x[:, None]), expected, atol=1e-6, rtol=1e-6)


def test_embeddings_return_every_16_bit_value(backend, dtype):
    bits = torch.arange(-(2**15), 2**15).short().repeat(2)[: 1773 * 37].view(1773, 37)
    table = bits.view(dtype) if dtype.itemsize == 2 else torch.randn(bits.shape)
    embedding = Embedding(EmbeddingSpec(vocab_size=1773, hidden_size=37), Weight(table))
    token_ids = torch.randperm(1773, dtype=torch.int32)
    actual = parts.lookup(embedding).on(backend)(token_ids)
    assert_close(actual, table[token_ids].float(), atol=0, rtol=0, equal_nan=True)


POINTWISE = {
    "scale": lambda x: x * -0.3,
    "shift": lambda x: x + 2,
    "soft_cap": lambda x: x.soft_cap(1.5),
    "clamp": lambda x: x.clamp(-0.5, 1),
    "square": lambda x: x * x,
    "double": lambda x: x + x,
    "one factor a row": lambda x: x * x.split(1, 66)[0],
    "swap": lambda x: x.split(20, 47)[1].concat(x, x.split(20, 47)[0]),
}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_ops_keep_nan_and_leave_their_input(backend, name):
    function, x = parts.Function(67, POINTWISE[name]), torch.randn(301, 67)
    x[3, 5] = torch.nan
    given = x.clone()
    assert_close(function.on(backend)(given), function(x), equal_nan=True)
    assert_close(given, x, atol=0, rtol=0, equal_nan=True)
