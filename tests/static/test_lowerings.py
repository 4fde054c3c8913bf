"""The static-shape lowerings beside their references, under the strict tracer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ferrule.backend import (
    NO_STATE,
    CausalConv,
    CausalConvSpec,
    ExpertMLP,
    ExpertMLPSpec,
    GatedDelta,
    ScanSpec,
    Shape,
    SSMScan,
    StaticBuffers,
    TiledExperts,
    Weight,
)
from ferrule.backend.static.scans import ChunkedScan, StaticConv
from ferrule_static.tracer import Tracer

SCAN = ScanSpec(num_heads=4, num_key_heads=2, key_dim=8, value_dim=6)
CONV = CausalConvSpec(num_channels=5, kernel_size=4, activation="silu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def recurrent(name):
    """The op, its lowering, and the widths of its inputs."""
    gates, width = (-torch.logspace(-3, 1.5, 4), torch.randn(4)), 2 * 16 + 24
    if name == "conv":
        op = CausalConv(CONV, torch.randn(4, 5), torch.randn(5))
        return op, StaticConv(op), [5]
    op = GatedDelta(SCAN, *gates) if name == "delta" else SSMScan(SCAN, *gates, torch.randn(4))
    return op, ChunkedScan(op), [width, 4, 4][: 3 if name == "delta" else 2]


def step(bucket, lens):
    """Sequences begin, go on in their slot, or start from the snapshot in slot 1."""
    table, stops = torch.zeros(bucket.num_seqs, 4, dtype=torch.int32), np.cumsum(lens).tolist()
    for seq, (length, stop) in enumerate(zip(lens, stops, strict=True)):
        read = (seq + 2, NO_STATE, 1)[seq % 3]
        table[seq] = torch.tensor([stop - length, stop, read, seq + 2])
    return SimpleNamespace(bucket=bucket, state_table=table)


@pytest.mark.parametrize("name", ["conv", "delta", "ssm"])
@pytest.mark.parametrize(
    ("sizes", "steps"),
    [
        ((4, 4, 1), [[1], [1, 1, 1, 1]]),
        ((24, 4, 24), [[24], [2, 1, 17, 3]]),
        ((200, 4, 200), [[200], [65, 65, 65, 5], [1, 129, 64], [3]]),
    ],
    ids=["decodes", "short", "long"],
)
def test_a_chunked_scan_is_its_reference_in_one_program(name, sizes, steps):
    (op, lowered, widths), bucket, trace = recurrent(name), Shape(*sizes, 0, 0), None
    for lens in steps:
        inputs, batch = [torch.randn(sizes[0], width) for width in widths], step(bucket, lens)
        expected_states = (states := torch.randn(7, *op.spec.state_shape)).clone()
        expected = op(*inputs, expected_states, batch.state_table)
        for x in inputs:
            x[sum(lens) :] = torch.nan
        with Tracer(trace) as tracer:
            got = lowered(*inputs, states, batch)
        trace = tracer.trace
        torch.testing.assert_close(got[: sum(lens)], expected[: sum(lens)], atol=5e-5, rtol=1e-5)
        torch.testing.assert_close(states[1:], expected_states[1:], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["conv", "delta", "ssm"])
def test_one_sequences_nan_reaches_no_other(name):
    op, lowered, widths = recurrent(name)
    inputs, states = [torch.randn(150, w) for w in widths], torch.randn(7, *op.spec.state_shape)
    inputs[0][:70] = states[0] = states[2] = torch.nan
    got = lowered(*inputs, states, step(Shape(150, 4, 150, 0, 0), [70, 2, 70]))
    assert got[70:142].isfinite().all()
    assert states[[1, 3, 4]].isfinite().all()


def test_the_delta_rule_holds_for_a_token_that_repeats():
    """With equal keys that are kept whole, the powers of a chunk's matrix reach 1e17."""
    op, batch = GatedDelta(SCAN, torch.zeros(4), torch.zeros(4)), step(Shape(64, 1, 64, 0, 0), [64])
    inputs = torch.randn(1, 56).repeat(64, 1), torch.zeros(64, 4), torch.full((64, 4), 9.0)
    states = torch.randn(3, *SCAN.state_shape)
    expected = op(*inputs, states.clone(), batch.state_table)
    torch.testing.assert_close(ChunkedScan(op)(*inputs, states, batch), expected)


def experts(num_experts, num_active, **fields):
    sizes = {"num_experts": num_experts, "num_active": num_active, "hidden_size": 8}
    spec = ExpertMLPSpec(**sizes, inner_size=6, activation="gelu", **fields)
    up, down = torch.randn(num_experts * spec.num_up_parts * 6, 8), torch.randn(num_experts * 8, 6)
    biases = [torch.randn(len(x)) for x in (up, down) if spec.has_bias]
    return ExpertMLP(spec, Weight(up / 3), Weight(down / 3), *biases)


def routed(scores, num_active):
    chosen = scores.topk(num_active).indices
    return torch.zeros_like(scores).scatter(1, chosen, torch.rand(chosen.shape) + 0.1)


@pytest.mark.parametrize(
    ("num_rows", "num_experts", "num_active"), [(1, 8, 2), (7, 64, 3), (130, 5, 2), (300, 64, 4)]
)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"has_bias": True, "limit": 0.7, "alpha": 1.7, "up_offset": 1.0},
        {"scales_input": True},
        {"gated": False, "has_bias": True},
    ],
    ids=["plain", "clamped", "scaled", "ungated"],
)
def test_tiles_hold_any_routing_in_one_program(num_rows, num_experts, num_active, fields):
    op, trace = experts(num_experts, num_active, **fields), None
    for skew in (0, 0.1, 1, 100):
        scores = torch.randn(num_rows, num_experts) + skew * torch.arange(num_experts)
        x, shares = torch.randn(num_rows, 8), routed(scores, num_active)
        x[3:4] = shares[3:4] = torch.nan
        assert TiledExperts.covers(op)
        with Tracer(trace) as tracer:
            got = TiledExperts(op)(x, shares)
        trace = tracer.trace
        torch.testing.assert_close(got, op(x, shares), equal_nan=True)


@pytest.mark.parametrize("num_rows", [1, 512, 2048])
def test_the_work_follows_the_chosen_experts_and_not_their_number(num_rows):
    op, x = experts(128, 8), torch.randn(num_rows, 8)
    with FlopCounterMode(display=False) as counter:
        TiledExperts(op)(x, routed(torch.randn(num_rows, 128), 8))
    assert 1 <= counter.get_total_flops() / (num_rows * 8 * 2 * 3 * 8 * 6) <= 3


def test_all_writes_to_a_buffer_are_one_program():
    buffers, programs = StaticBuffers(torch.device("cpu")), []
    buffer, expected = buffers.zeros((3, 4, 2**14), torch.float32), torch.zeros(12, 2**14)

    def write_part(*args, real=buffers.write_part):
        with Tracer(programs[0] if programs else None) as tracer:
            real(*args)
        programs.append(tracer.trace)

    buffers.write_part = write_part
    for rows in ([7], [11, 0, 5, 6, 2], list(range(9))):
        expected[rows] = values = torch.randn(len(rows), 2**14)
        buffers.write(buffer, np.array(rows, np.int32), values)
        assert torch.equal(buffer.view(12, -1), expected)
    assert len(programs) == 1 + 2 + 3
