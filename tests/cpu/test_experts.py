import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ferrule import backend as fb
from tests.cpu import blocks, parts
from tests.cpu.decoders import GROUPS, decoder
from tests.cpu.parts import Function

ROUTINGS = ["softmax", "normalised", "sigmoid", "normalised_sigmoid", "sparse_mixer"]


def assert_matches_the_references(backend, forward, x):
    function = Function(x.shape[1], forward)
    expected = function(x)
    assert_close(function.on(backend)(x), expected, equal_nan=True)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_experts_match_the_reference(backend, routing):
    experts, x = parts.experts(43, 21, routing), torch.randn(300, 43)
    x[7, 0] = torch.nan
    assert_matches_the_references(backend, experts, x)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_shares_may_change_between_the_router_and_the_experts(backend, routing):
    (router, route, mlps), x = parts.experts(43, 21, routing), torch.randn(300, 43)
    x[7, 0] = torch.nan
    assert_matches_the_references(
        backend, lambda x: x.apply(mlps, parts.through(x, router, route) * 2.5), x
    )


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_lowest_expert_wins_a_tie(make_backend, routing):
    experts, x = parts.experts(5, 8, routing), torch.randint(-1, 2, (200, 5)).float()
    experts.router.weight, experts.router.bias = fb.Weight(torch.eye(5)), None
    assert_matches_the_references(make_backend(), experts, x)


@pytest.mark.parametrize("routing", ROUTINGS[:4])
@pytest.mark.parametrize(("has_bias", "num_groups"), [(True, 1), (True, 4), (False, 4)])
def test_routing_with_a_bias_and_in_groups(make_backend, routing, has_bias, num_groups):
    groups = {"num_groups": num_groups, "num_active_groups": min(num_groups, 2)}
    spec = fb.RouteSpec(num_active=3, routing=routing, has_bias=has_bias, **groups)
    noise = torch.randn(50, 12, generator=torch.Generator().manual_seed(0))
    route = fb.Route(spec, 0.2 * noise[0] if has_bias else None)
    assert_matches_the_references(make_backend(), lambda x: x.apply(route), noise)


@pytest.mark.parametrize(
    "fields",
    [
        {"limit": 0.5, "alpha": 1.702, "up_offset": 1.0},
        {"limit": 0.5, "activation": "gelu"},
        {"scales_input": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_routed_apart", [False, True])
def test_experts_with_biases_and_every_option(isa, make_backend, fields, is_routed_apart):
    """The first expert's scale is zero, so routed apart it is not picked, and has no bias."""
    (router, route, mlps), x = parts.experts(43, 21, "sigmoid"), torch.randn(300, 43)
    route.spec, route.scales = replace(route.spec, has_scales=True), torch.arange(5) / 2
    mlps.spec = replace(mlps.spec, has_bias=True, **fields)
    mlps.up_bias, mlps.down_bias, x[7, 0] = torch.randn(5 * 42), torch.randn(5 * 43), torch.nan

    def forward(x):
        return x.apply(mlps, parts.through(x, router, route) * (1 + is_routed_apart))

    assert_matches_the_references(make_backend(), forward, x)


@pytest.mark.parametrize("scales_input", [False, True])
def test_experts_with_no_gate(backend, scales_input):
    experts, x = parts.experts(43, 21, gated=False), torch.randn(300, 43)
    mlps = experts.mlps
    mlps.spec = replace(mlps.spec, has_bias=True, scales_input=scales_input)
    mlps.up_bias, mlps.down_bias, x[7, 0] = torch.randn(5 * 21), torch.randn(5 * 43), torch.nan
    assert_matches_the_references(backend, experts, x)
    assert not hasattr(mlps, "up")  # the kernel has taken it


def test_what_acts_on_a_gate_needs_one():
    with pytest.raises(ValueError, match=r"need a gate.* limit=7"):
        replace(parts.experts(8, 8, gated=False).mlps.spec, limit=7)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("name", blocks.FACTORS)
def test_experts_in_blocks_match_the_reference(isa, make_backend, name, gated):
    experts, x = parts.experts(256, 256, format=name, gated=gated), torch.randn(9, 256)
    assert_matches_the_references(make_backend(quantize_activations=False), experts, x)


@pytest.mark.parametrize("name", blocks.FACTORS)
def test_an_expert_in_blocks_rounds_its_inputs_as_an_mlp_does(backend, name):
    def linear(data):
        spec = fb.LinearSpec(in_features=256, out_features=len(data))
        return fb.Linear(spec, fb.Weight(data, name))

    experts, x = parts.experts(256, 256, format=name), torch.randn(9, 256)
    gate, shares = parts.activation("silu", gated=True), experts.route(experts.router(x))
    expected = sum(
        share[:, None] * Function.of(256, linear(up), gate, linear(down)).on(backend)(x)
        for share, up, down in zip(
            shares.T, experts.mlps.up.data.chunk(5), experts.mlps.down.data.chunk(5), strict=True
        )
    )
    assert_close(Function(256, experts).on(backend)(x), expected)


@pytest.mark.parametrize("format", [torch.float32, torch.bfloat16, "q4_0"], ids=str)
def test_outputs_ignore_the_batch_and_the_threads(isa, make_backend, format):
    def native(num_threads):
        return Function(64, parts.experts(64, 96, format=format)).on(make_backend(num_threads))

    x = torch.randn(500, 64)  # more than a band for each expert, and than a wave for all
    together = native(1)(x)
    for layer in map(native, (2, 7)):
        pieces = x.split([0, 1, 2, 3, 17, 477])
        assert torch.equal(torch.cat([layer(piece) for piece in pieces]), together)


def test_an_expert_that_is_not_picked_is_not_read(make_backend):
    experts, x = parts.experts(43, 21), torch.randn(30, 43)
    experts.router.bias[0] = -100
    expected = Function(43, experts)(x)
    experts.mlps.up.data[: 2 * 21] = experts.mlps.down.data[:43] = torch.nan
    assert_close(Function(43, experts).on(make_backend())(x), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the pages")
def test_large_experts_are_freed_while_they_are_packed(make_backend, monkeypatch):
    monkeypatch.setattr("ferrule_cpu.packer._LARGE_BYTES", 0)
    graph, large = decoder("experts"), parts.experts(parts.HIDDEN_SIZE, 200).mlps
    next(node for node in graph.nodes if node.is_a(fb.ExpertMLP)).op = large
    originals = large.up.data, large.down.data
    make_backend().lower(graph, parts.make_setup(groups=GROUPS))
    assert all((data == 0).float().mean() > 0.5 for data in originals)
