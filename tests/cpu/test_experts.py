import sys

import pytest
import torch
from torch.testing import assert_close

from ferrule import backend as fb
from ferrule_cpu.modules import NativeLayer
from tests.cpu import blocks, parts

SETUP = parts.make_setup()
ROUTINGS = ["softmax", "normalised", "sparse_mixer"]


@pytest.mark.parametrize("routing", ROUTINGS)
def test_experts_match_the_reference(backend, routing):
    experts, x = parts.experts(43, 21, routing), torch.randn(300, 43)
    x[7, 0] = torch.nan
    expected = experts(x)
    native = backend.lower(experts, SETUP)
    assert isinstance(native, NativeLayer)
    assert_close(native(x), expected, equal_nan=True)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_lowest_expert_wins_a_tie(make_backend, routing):
    experts, x = parts.experts(5, 8, routing), torch.randint(-1, 2, (200, 5)).float()
    experts.router.weight, experts.router.bias = fb.Weight(torch.eye(5)), None
    expected = experts(x)
    assert_close(make_backend().lower(experts, SETUP)(x), expected)


@pytest.mark.parametrize("name", blocks.FACTORS)
def test_experts_in_blocks_match_the_reference(isa, make_backend, name):
    experts, x = parts.experts(256, 256, format=name), torch.randn(9, 256)
    expected = experts(x)
    assert_close(make_backend(quantize_activations=False).lower(experts, SETUP)(x), expected)


@pytest.mark.parametrize("name", blocks.FACTORS)
def test_an_expert_in_blocks_rounds_its_inputs_as_an_mlp_does(backend, name):
    def linear(data):
        spec = fb.LinearSpec(in_features=256, out_features=len(data))
        return fb.Linear(spec, fb.Weight(data, name))

    experts, x = parts.experts(256, 256, format=name), torch.randn(9, 256)
    spec, shares = fb.MLPSpec(activation="silu", gated=True), experts.route(experts.router(x))
    expected = sum(
        share[:, None] * backend.lower(fb.MLP(spec, linear(up), linear(down)), SETUP)(x)
        for share, up, down in zip(
            shares.T, experts.up.data.chunk(5), experts.down.data.chunk(5), strict=True
        )
    )
    assert_close(backend.lower(experts, SETUP)(x), expected)


@pytest.mark.parametrize("format", [torch.float32, torch.bfloat16, "q4_0"], ids=str)
def test_outputs_ignore_the_batch_and_the_threads(isa, make_backend, format):
    def native(num_threads):
        return make_backend(num_threads).lower(parts.experts(64, 96, format=format), SETUP)

    x = torch.randn(500, 64)  # more than a band for each expert, and than a wave for all
    together = native(1)(x)
    for layer in map(native, (2, 7)):
        pieces = x.split([0, 1, 2, 3, 17, 477])
        assert torch.equal(torch.cat([layer(piece) for piece in pieces]), together)


def test_an_expert_that_is_not_picked_is_not_read(make_backend):
    experts, x = parts.experts(43, 21), torch.randn(30, 43)
    experts.router.bias[0] = -100
    expected = experts(x)
    experts.up.data[: 2 * 21] = experts.down.data[:43] = torch.nan
    assert_close(make_backend().lower(experts, SETUP)(x), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the pages")
def test_large_experts_are_freed_while_they_are_packed(make_backend, monkeypatch):
    monkeypatch.setattr("ferrule_cpu.packer._LARGE_BYTES", 0)
    decoder = parts.decoder()
    decoder.blocks[0].mlp = experts = parts.experts(parts.HIDDEN_SIZE, 200)
    originals = experts.up.data, experts.down.data
    make_backend().lower(decoder, SETUP)
    assert all((data == 0).float().mean() > 0.5 for data in originals)
