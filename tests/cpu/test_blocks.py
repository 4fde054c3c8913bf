"""Quantised weights, against the `gguf` package or the formats' own decoders."""

import gguf
import pytest
import torch
from torch.testing import assert_close

from ferrule import backend as fb
from ferrule_cpu.backend import CpuBackend
from ferrule_cpu.programs import NativeLayer
from tests.cpu import blocks, parts
from tests.support.formats import FORMATS

SETUP = parts.make_setup()


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


def widths(name):
    """One block, and several slices of 256: the last of them short, if the format allows."""
    size = fb.WEIGHT_FORMATS[name].num_values
    return size, 608 if size == 32 else 512 + size


def in_float64(linear, x):
    y = x.double() @ blocks.values(linear.weight).double().T
    return (y if linear.bias is None else y + linear.bias).float()


def test_every_format_of_the_core_is_native():
    assert CpuBackend.weight_formats == {"dense", *fb.WEIGHT_FORMATS}


@pytest.mark.parametrize("quantize", [True, False])
def test_matmuls_match_float64_and_ignore_the_batch(isa, make_backend, name, quantize):
    backend = make_backend(quantize_activations=quantize)
    for in_features, out_features in zip(widths(name), (1, 95), strict=True):
        linear = blocks.linear(name, in_features, out_features)
        x = blocks.whole_inputs(261, in_features) if quantize else torch.randn(261, in_features)
        expected = in_float64(linear, x)
        native = backend.lower(linear, SETUP)
        together = native(x)
        assert_close(together, expected)
        for num_rows in [*range(25), 128, 129]:
            assert torch.equal(native(x[5 : 5 + num_rows]), together[5 : 5 + num_rows])


@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("name", [each for each in FORMATS if "fp8" not in each.values[0]])
def test_the_largest_integer_sums_do_not_overflow(backend, name, fill):
    linear = blocks.linear(name, 256, 32, bias=False, fill=fill)
    signs = torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [-1, 1, 1, 1]])
    x = signs.repeat(1, 64) * (127 / 128)
    expected = in_float64(linear, x)
    native = backend.lower(linear, SETUP)
    assert_close(native(x), expected)
    assert_close(torch.cat([native(row) for row in x.split(1)]), expected)


def test_inputs_are_rounded_as_finely_as_q8_0(backend):
    identity = torch.zeros(96, 3, 34, dtype=torch.uint8)
    identity[..., :2] = torch.ones(1).half().view(torch.uint8)
    identity[..., 2:] = torch.eye(96).view(96, 3, 32)
    spec = fb.LinearSpec(in_features=96, out_features=96)
    native = backend.lower(fb.Linear(spec, fb.Weight(identity.flatten(1), "q8_0")), SETUP)
    x = torch.randn(9, 96) * 10.0 ** torch.randint(-2, 3, (9, 96))
    packed = gguf.quants.quantize(x.numpy(), gguf.GGMLQuantizationType.Q8_0)
    levels = torch.from_numpy(packed).view(9, 3, 34)[..., 2:].view(torch.int8)
    scales = x.view(9, 3, 32).abs().amax(-1, keepdim=True) / 127
    assert_close(native(x), (levels * scales).flatten(1), atol=0, rtol=1e-6)


def test_odd_inputs_reach_only_their_own_rows(backend, name):
    linear = blocks.linear(name, 256, 40, bias=False)
    x = blocks.whole_inputs(6, 256)
    x[0], x[1] = 0, 1e-40
    expected = in_float64(linear, x)
    x[3, 77], x[4, 0], x[5, 255] = torch.nan, torch.inf, -torch.nan
    actual = backend.lower(linear, SETUP)(x)
    assert_close(actual[:3], expected[:3])
    assert not actual[3:].isfinite().any()


def test_embeddings_are_exact(backend, name):
    width = widths(name)[1]
    table = blocks.weight(name, width, 70)
    expected, token_ids = blocks.values(table), torch.randperm(70, dtype=torch.int32)
    spec = fb.EmbeddingSpec(vocab_size=70, hidden_size=width)
    native = parts.lookup(fb.Embedding(spec, table, torch.float32)).on(backend)
    assert torch.equal(native(token_ids), expected[token_ids])


def test_joined_parts_give_what_they_give_alone(backend):
    def make_parts():
        torch.manual_seed(2)
        return [
            blocks.linear("q4_k", 512, 70),
            blocks.linear("q4_k", 512, 5, bias=False),
            parts.linear(512, 33, torch.float16),
            blocks.linear("q6_k", 512, 41),
            blocks.linear("q4_k", 512, 32),
        ]

    joined = backend.lower(blocks.joined(*make_parts()), SETUP)
    alone = [backend.lower(part, SETUP) for part in make_parts()]
    assert isinstance(joined, NativeLayer)
    for x in torch.randn(300, 512).split([1, 3, 7, 289]):
        assert torch.equal(joined(x), torch.cat([part(x) for part in alone], dim=1))


@pytest.mark.parametrize("is_joined", [False, True])
def test_gated_mlps(backend, name, is_joined):
    up = blocks.linear(name, 256, 106)
    if is_joined:
        up = blocks.joined(blocks.linear(name, 256, 53), blocks.linear("q5_k", 256, 53))
    mlp = parts.Function.of(256, up, parts.activation("silu", gated=True), parts.linear(53, 9))
    x = blocks.whole_inputs(11, 256)
    expected = mlp(x)
    assert_close(mlp.on(backend)(x), expected)


def test_bad_blocks_and_options_are_refused(make_backend):
    def lower(data):
        spec = fb.LinearSpec(in_features=32, out_features=2)
        return make_backend().lower(fb.Linear(spec, fb.Weight(data, "q8_0")), SETUP)

    with pytest.raises(ValueError, match="35 bytes is not whole blocks of 34"):
        lower(torch.zeros(2, 35, dtype=torch.uint8))
    with pytest.raises(TypeError, match="must be uint8"):
        lower(torch.zeros(2, 34))
    with pytest.raises(ValueError, match=r"input must be \[1, 64\], not \[1, 32\]"):
        lower(torch.zeros(2, 68, dtype=torch.uint8))(torch.ones(1, 32))
    with pytest.raises(ValueError, match="quantize_activations must be true or false, not 'no'"):
        make_backend(quantize_activations="no")
