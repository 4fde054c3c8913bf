"""Routing and the grouped matmuls, against the core's `Route` and `ExpertMLP`."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ferrule.backend import (
    ExpertMLP,
    ExpertMLPSpec,
    Linear,
    LinearSpec,
    Options,
    Route,
    RouteSpec,
    Weight,
)
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu import fused, tiles
from ferrule_cuda._gpu.chip import Chip
from ferrule_cuda._gpu.fused import Experts
from ferrule_cuda._gpu.kernels.routing import ROUTINGS, route, share_out
from ferrule_cuda._gpu.matmuls import make_matmul
from tests.triton.matrices import copied, random_weight

SMALL = ExpertMLPSpec(num_experts=3, num_active=2, hidden_size=72, inner_size=40, activation="silu")
QWEN3 = replace(SMALL, num_experts=128, num_active=8, hidden_size=2048, inner_size=768)
PHI = replace(QWEN3, num_experts=16, num_active=2, inner_size=1600)
CLAMPED = {"has_bias": True, "limit": 1.5, "alpha": 1.702, "up_offset": 1.0}
GPT_OSS = replace(SMALL, num_experts=32, num_active=4, hidden_size=2880, inner_size=2880, **CLAMPED)
LLAMA4 = replace(PHI, num_active=1, scales_input=True)
SCALED = {"scales_input": True, "has_bias": True}
UNGATED = {"gated": False, "activation": "relu2"}
NEMOTRON = replace(PHI, num_active=6, hidden_size=2688, inner_size=1856, **UNGATED)


def shares_of(routes):
    """[num_tokens, num_experts], from the lists that the matmuls read."""
    counts, pairs, shares = (each.cpu() for each in routes[:3])
    table = torch.zeros(pairs.T.shape)
    for expert, count in enumerate(counts):
        own = pairs[expert, :count].long()
        table[own % len(table), expert] = shares.flatten()[own]
    return table


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_with_ties_and_padding(backend, routing):
    spec, launch = RouteSpec(num_active=3, routing=routing, jitter=0.2), backend.launch
    partials = torch.randint(-4, 4, (2, 7, 6), generator=torch.Generator().manual_seed(0)) / 2
    partials[:, 0], partials[:, 1] = 0, partials[:, 1] - 9
    slots = torch.tensor([16, 17, 18, 0, 40, 41, 42], dtype=torch.int32)
    expected, partials = Route(spec)(partials.sum(0)), partials.to(backend.device)
    routes = route(launch, partials, Route(spec), 3, torch.float16, slots.to(backend.device))
    torch.testing.assert_close(shares_of(routes), expected * (slots != 0)[:, None])
    assert routes.counts.sum() == 6 * 3
    for lone in (slice(2, 3), slice(3, 4)):
        scores, own_slots = partials[:, lone].contiguous(), slots[lone].to(backend.device)
        alone = route(launch, scores, Route(spec), 3, torch.float16, own_slots)
        assert torch.equal(shares_of(alone), shares_of(routes)[lone])
    torch.testing.assert_close(
        share_out(launch, partials, Route(spec), torch.float16).cpu(), expected
    )


@pytest.mark.parametrize("routing", ["normalised", "sigmoid", "normalised_sigmoid"])
@pytest.mark.parametrize(("has_bias", "num_groups"), [(True, 1), (True, 4), (False, 4)])
def test_routing_with_a_bias_and_in_groups(backend, routing, has_bias, num_groups):
    groups = {"num_groups": num_groups, "num_active_groups": min(num_groups, 2)}
    spec = RouteSpec(num_active=3, routing=routing, has_bias=has_bias, **groups)
    noise = torch.randn(6, 12, generator=torch.Generator().manual_seed(0))
    scores, bias = noise[1:], 0.2 * noise[0] if has_bias else None
    op = Route(spec, bias.to(backend.device) if has_bias else None)
    shares = share_out(backend.launch, scores[None].to(backend.device), op, torch.float32)
    torch.testing.assert_close(shares.cpu(), Route(spec, bias)(scores))


def test_each_expert_scales_its_share(backend):
    spec = RouteSpec(num_active=3, routing="normalised", has_scales=True)
    noise = torch.randn(6, 12, generator=torch.Generator().manual_seed(0))
    on_device = noise.to(backend.device)
    op = Route(spec, scales=on_device[0])
    shares = share_out(backend.launch, on_device[None], op, torch.float32)
    torch.testing.assert_close(shares.cpu(), Route(spec, scales=noise[0])(noise))


def test_given_shares_are_kept_whatever_their_sign_and_number(backend):
    shares = torch.tensor([[0, 1 / 3, 0, -2.5, 0], [0, 0, 0, 0, 1e-9], [0] * 5])
    routes = route(backend.launch, shares[None].to(backend.device), None, 2, torch.float16, None)
    assert torch.equal(shares_of(routes), shares)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_scores_that_are_not_numbers_pick_distinct_experts_and_spoil_the_result(backend, routing):
    scores = torch.tensor([[math.nan] * 3, [-math.inf] * 3, [math.inf, 0, math.inf]])
    spec, scores = RouteSpec(num_active=2, routing=routing), scores[None].to(backend.device)
    routes = route(backend.launch, scores, Route(spec), 2, torch.float32, None)
    assert routes.counts.tolist() == [3, 2, 1]
    is_spoilt = routes.shares.isnan().any(dim=0).tolist()
    assert is_spoilt == [True] + ["sigmoid" not in routing] * 2


def pair(backend, setup, spec, formats):
    """The kernels, and the references in float32. Scores are exact in every dtype."""
    generator, count, device = torch.Generator().manual_seed(0), spec.num_experts, backend.device
    hidden, inner = spec.hidden_size, spec.inner_size
    shapes = (spec.num_up_parts * inner, hidden), (hidden, inner)
    weights = [
        random_weight(format, count * num_rows, width, setup.dtype, generator)
        for format, (num_rows, width) in zip(formats, shapes, strict=True)
    ]
    biases = [
        torch.randn(count * num_rows, generator=generator).to(device, setup.dtype)
        for num_rows, _ in shapes * spec.has_bias
    ]
    routing = "sigmoid" if spec.scales_input else "sparse_mixer" if spec is PHI else "normalised"
    picks = Route(RouteSpec(num_active=spec.num_active, routing=routing, jitter=0.01))
    router = Linear(
        LinearSpec(in_features=spec.hidden_size, out_features=count),
        Weight(torch.eye(count, spec.hidden_size, dtype=setup.dtype, device=device)),
    )
    dense = [Weight(w.dequantized(torch.float32).to(device)) for w in weights]
    exact = ExpertMLP(spec, *dense, *(bias.to(torch.float32, copy=True) for bias in biases))
    kernels = Experts(
        ExpertMLP(spec, *(copied(weight, device) for weight in weights), *biases),
        make_matmul(router, setup, backend.launch, may_split=True),
        picks,
        setup,
        backend.launch,
        has_logit_rows=False,
        leaves_partials=False,
    )

    def grouped(x):
        slots = torch.ones(1, len(x), dtype=torch.int32, device=device)
        return kernels(SimpleNamespace(plan={"slots": slots}), x)

    grouped.weights = kernels._up, kernels._down
    return grouped, lambda x: exact(x, picks(x[:, :count]))


def tokens(setup, spec, count):
    x = torch.randn(count, spec.hidden_size, generator=torch.Generator().manual_seed(1))
    return x.to(setup.device, setup.dtype)


def assert_close(got, expected):
    """Both weights, the inner values, the partial sums and their sum are rounded once each."""
    eps = max(torch.finfo(got.dtype).eps, 4e-6)
    assert ((got - expected).norm(dim=1) <= 2 * eps * expected.norm(dim=1)).all()


def test_an_expert_with_several_tiles_and_one_with_none(backend, dtype):
    setup = replace(part_setup(backend, dtype=dtype), options=Options(deterministic=True))
    grouped, portable = pair(backend, setup, SMALL, ["dense", "dense"])
    x = tokens(setup, SMALL, 35)
    x[:, 1] = -5
    up, down = grouped.weights
    up.values[80:160] = down.values[72:144] = math.nan
    assert_close(grouped(x), portable(x.float()))


@pytest.mark.parametrize(
    ("formats", "sizes", "count"),
    [
        (["dense", "dense"], (128, 128), 40),
        (["fp8", "fp8"], (72, 40), 3),
        (["q4_k", "q5_0"], (256, 32), 1),
        (["q8_0", "dense"], (32, 24), 3),
    ],
    ids=str,
)
def test_each_format(backend, formats, sizes, count):
    setup = part_setup(backend, dtype="float16")
    spec = replace(SMALL, hidden_size=sizes[0], inner_size=sizes[1], activation="gelu_tanh")
    grouped, portable = pair(backend, setup, spec, formats)
    x = tokens(setup, spec, count)
    assert_close(grouped(x), portable(x.float()))


@pytest.mark.parametrize(
    ("fields", "format"),
    [(CLAMPED, "dense"), (CLAMPED, "q8_0"), (SCALED, "dense"), (SCALED, "q4_0")],
    ids=["clamped", "clamped-q8_0", "scaled-inputs", "scaled-inputs-q4_0"],
)
def test_each_option(backend, fields, format):
    setup = part_setup(backend, dtype="float16")
    spec = replace(SMALL, hidden_size=96, inner_size=32, **fields)
    grouped, portable = pair(backend, setup, spec, [format] * 2)
    for x in (tokens(setup, spec, 3), tokens(setup, spec, 1)):
        assert_close(grouped(x), portable(x.float()))


@pytest.mark.parametrize(
    ("format", "fields"),
    [("dense", {}), ("dense", {"has_bias": True}), ("fp8", {}), ("q8_0", {"has_bias": True})],
    ids=str,
)
def test_experts_with_no_gate(backend, format, fields):
    """An expert's columns end inside a tile, and not in its first."""
    setup = part_setup(backend, dtype="float16")
    spec = replace(SMALL, hidden_size=32, inner_size=160, **UNGATED | fields)
    grouped, portable = pair(backend, setup, spec, [format] * 2)
    for x in (tokens(setup, spec, 3), tokens(setup, spec, 1)):
        assert_close(grouped(x), portable(x.float()))


def test_which_experts_are_dequantised():
    def dequantizes(spec, count, dtype=torch.bfloat16, is_hopper=True, deterministic=False):
        chip = Chip(num_cores=132, is_hopper=is_hopper)
        return tiles.dequantizes_experts(chip, dtype, spec, count, deterministic=deterministic)

    assert dequantizes(GPT_OSS, 8192)
    assert not dequantizes(GPT_OSS, 8191)
    assert dequantizes(QWEN3, 16384)
    assert not dequantizes(QWEN3, 16383)
    assert not dequantizes(GPT_OSS, 8192, is_hopper=False)
    assert not dequantizes(GPT_OSS, 8192, deterministic=True)
    wide = replace(GPT_OSS, num_experts=64)  # 1.98 GiB in bfloat16
    assert dequantizes(wide, 2**16)
    assert not dequantizes(wide, 2**16, torch.float32)
    assert not dequantizes(replace(GPT_OSS, num_experts=128), 2**16)


@pytest.fixture
def dequantize(backend, monkeypatch):
    if not backend.launch.chip.is_hopper:
        pytest.skip("only a Hopper dequantises experts")
    monkeypatch.setattr(fused, "dequantize", spy := mock.Mock(wraps=fused.dequantize))
    return spy


@pytest.mark.parametrize(
    ("formats", "fields", "deterministic", "num_copies"),
    [
        (["mxfp4", "mxfp4"], CLAMPED, False, 2),
        (["q8_0", "dense"], UNGATED, False, 1),
        (["q8_0", "q4_0"], {}, True, 0),
    ],
    ids=["mxfp4", "mixed", "deterministic"],
)
def test_busy_experts(backend, monkeypatch, dequantize, formats, fields, deterministic, num_copies):
    monkeypatch.setattr(tiles, "_BUSY_EXPERT_TOKENS", 2)
    options = Options(deterministic=deterministic)
    setup = replace(part_setup(backend, dtype="float16"), options=options)
    spec = replace(SMALL, hidden_size=96, inner_size=32, **fields)
    grouped, portable = pair(backend, setup, spec, formats)
    x = tokens(setup, spec, 3)
    assert_close(grouped(x), portable(x.float()))
    assert dequantize.call_count == num_copies


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "formats"),
    [
        pytest.param(replace(GPT_OSS, num_experts=8), ["mxfp4"] * 2, id="gpt-oss-mxfp4"),
        pytest.param(replace(QWEN3, num_experts=16), ["q4_k", "q6_k"], id="qwen3-q4_k_m"),
    ],
)
def test_busy_experts_of_real_sizes(target, backend, dequantize, spec, formats):
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    setup = part_setup(backend)
    grouped, portable = pair(backend, setup, spec, formats)
    x = tokens(setup, spec, 2048)
    assert_close(grouped(x), portable(x.float()))
    assert dequantize.call_count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("spec", "formats"),
    [
        pytest.param(QWEN3, ["dense"] * 2, id="qwen3"),
        pytest.param(QWEN3, ["q4_k", "q6_k"], id="qwen3-q4_k_m"),
        pytest.param(PHI, ["dense"] * 2, id="phi"),
        pytest.param(PHI, ["fp8"] * 2, id="phi-fp8"),
        pytest.param(replace(GPT_OSS, num_experts=8), ["dense"] * 2, id="gpt-oss"),
        pytest.param(replace(GPT_OSS, num_experts=8), ["mxfp4"] * 2, id="gpt-oss-mxfp4"),
        pytest.param(LLAMA4, ["dense"] * 2, id="llama4"),
        pytest.param(NEMOTRON, ["dense"] * 2, id="nemotron"),
        pytest.param(NEMOTRON, ["q5_0", "q8_0"], id="nemotron-in-blocks"),
    ],
)
def test_real_sizes_in_every_tile(target, backend, spec, formats, deterministic):
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    setup = replace(part_setup(backend), options=Options(deterministic=deterministic))
    grouped, portable = pair(backend, setup, spec, formats)
    x = tokens(setup, spec, 1500)
    x[:, 3] += 1  # a favourite, which has several tiles
    expected = portable(x.float())
    for count in (1, *tiles.ROW_TILES, 1500):
        got = grouped(x[:count])
        assert_close(got, expected[:count])
        assert not deterministic or torch.equal(got[:1], grouped(x[:1]))
