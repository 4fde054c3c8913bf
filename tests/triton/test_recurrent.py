"""The recurrent ops' kernels against their references, and whole hybrids against transformers."""

from itertools import chain
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from ferrule.backend import NO_STATE, CausalConv, CausalConvSpec, GatedDelta, ScanSpec, SSMScan
from ferrule.conformance import CHECKS
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.scenarios import Traffic
from ferrule_cuda._gpu.kernels.convolution import convolve
from ferrule_cuda._gpu.kernels.layers import side_by_side
from ferrule_cuda._gpu.kernels.scan import scan
from tests.support.logprobs import rows_of, small_worker
from tests.support.tiny_models import TINY_HYBRIDS, reference_rows, save_tiny

QUICK = ("convolution/float16", "gated-delta/float16", "ssm-scan/float16")


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(check, id=name, marks=[] if name in QUICK else pytest.mark.slow)
        for check in CHECKS
        if (name := check.name.removeprefix("recurrent/")) != check.name and "bfloat" not in name
    ],
)
def test_the_conformance_checks(target, check):
    """On a GPU, tests/conformance runs them all."""
    check.run(target)


def long_step(device):
    """Lengths on each side of a chunk's and a run's, and more sequences than one search takes."""
    lengths = torch.tensor([5, 64, 1, 530, *[0] * 260, 6, 257, 65, 0])
    stops, slots = lengths.cumsum(0), (lengths > 0).cumsum(0) * (lengths > 0)
    reads = torch.where(lengths == 64, NO_STATE, slots)
    table = torch.stack((stops - lengths, stops, reads, slots), dim=1).int().to(device)
    bucket = SimpleNamespace(num_seqs=len(lengths), max_query_len=530)
    return SimpleNamespace(bucket=bucket, state_table=table), int(stops[-1]), int(slots.max()) + 1


def assert_as_the_reference(op, kernel, inputs, states, batch, dtype):
    expected_states = states.clone()
    expected = op(*(x.float() for x in inputs), expected_states, batch.state_table)
    got = kernel(*inputs)
    tolerance = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}[dtype]  # as in conformance
    assert (got - expected).norm(dim=1).max() <= tolerance * expected.norm(dim=1).mean()
    assert (states - expected_states)[1:].norm() <= tolerance * expected_states[1:].norm()


def test_a_convolution_over_several_runs(backend, randn, dtype):
    batch, num_tokens, num_slots = long_step(backend.device)
    spec = CausalConvSpec(num_channels=40, kernel_size=4, activation="silu")
    op = CausalConv(spec, randn(4, 40, dtype="float32"), randn(40, dtype="float32"))
    states = randn(num_slots, 2, *spec.state_shape, dtype="float32")[:, 1]  # with gaps

    def kernel(x):
        return convolve(backend.launch, op, False, x, states, batch)

    assert_as_the_reference(op, kernel, [randn(num_tokens, 40, dtype=dtype)], states, batch, dtype)


@pytest.mark.parametrize("kind", [GatedDelta, SSMScan])
def test_a_scan_over_several_chunks(target, backend, randn, dtype, kind):
    """Some tokens repeat one key, which is the worst case for a chunk's triangular system. One has
    a key of zeros, whose scale times its value is more than a float16 holds."""
    batch, num_tokens, num_slots = long_step(backend.device)
    size = 128 if target.device == "cuda" else 24
    spec = ScanSpec(num_heads=2, num_key_heads=1, key_dim=size, value_dim=size)
    rates = torch.tensor([-0.01, -1.0], device=backend.device)
    others = [randn(2, dtype="float32") for _ in range(1 + (kind is SSMScan))]
    op, x = kind(spec, rates, *others), randn(num_tokens, 4 * size, dtype=dtype)
    if kind is GatedDelta:
        x[100:200, size : 2 * size] = x[99, size : 2 * size]
        x[300, size : 2 * size], x[:, 2 * size :] = 0, 100 * x[:, 2 * size :]
    gates = [randn(num_tokens, 2, dtype=dtype, scale=2) for _ in range(1 + (kind is GatedDelta))]
    states = randn(num_slots, 2, *spec.state_shape, dtype="float32")[:, 1]  # with gaps

    def kernel(*inputs):
        return scan(backend.launch, op, False, batch, states, *inputs)

    assert_as_the_reference(op, kernel, [x, *gates], states, batch, dtype)


@pytest.mark.parametrize("kind", [CausalConv, GatedDelta, SSMScan])
def test_layers_side_by_side_do_as_they_do_alone(backend, randn, dtype, kind):
    """The last sequence's state goes to the spare slot."""
    rows = [[0, 4, 1, 2], [4, 5, NO_STATE, 3], [5, 7, 4, 0], [0, 0, 0, 0]]
    table = torch.tensor(rows, dtype=torch.int32, device=backend.device)
    batch = SimpleNamespace(bucket=SimpleNamespace(num_seqs=4, max_query_len=4), state_table=table)
    ops, alone, together = [], [], []
    for x in randn(8, 3 * 272, dtype=dtype).chunk(3, dim=1):
        if kind is CausalConv:
            spec = CausalConvSpec(num_channels=272, kernel_size=4, activation="silu")
            op = kind(spec, randn(4, 272, dtype="float32"), randn(272, dtype="float32"))
        else:
            spec = ScanSpec(num_heads=2, num_key_heads=1, key_dim=16, value_dim=48)
            rates, *others = (randn(2, dtype="float32") for _ in range(2 + (kind is SSMScan)))
            op = kind(spec, -rates.abs(), *others)
        states = randn(5, *spec.state_shape, dtype="float32")
        parts = (x[:, :128], x[:, 128:130], x[:, 130:132])[: 2 + (kind is GatedDelta)]
        for inputs, own in (alone, states), (together, states.clone()):
            inputs.append((x, own, batch) if kind is CausalConv else (batch, own, *parts))
        ops.append((op, False))
    function, axis = (convolve, 1) if kind is CausalConv else (scan, 0)
    launch = mock.Mock(wraps=backend.launch, chip=backend.launch.chip)

    results = side_by_side(launch, function, axis, ops, *chain(*together))
    assert launch.call_count == 1
    for result, settings, own, joined in zip(results, ops, alone, together, strict=True):
        torch.testing.assert_close(result[:7], function(backend.launch, *settings, *own)[:7])
        torch.testing.assert_close(joined[1], own[1])


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", TINY_HYBRIDS)
def test_each_family_is_fused_and_answers_as_transformers_does(
    target, tmp_path, name, deterministic
):
    folder = save_tiny(tmp_path, name)
    sizes = {"max_model_len": 16, "max_num_seqs": 2, "max_num_batched_tokens": 4}
    with small_worker(folder, target.device, deterministic=deterministic, **sizes) as worker:
        assert all(node.kernel for node in worker._runner.model.graph.nodes)
        request = Traffic(worker, name).request(6, 2, logprobs=8)
        completions = complete(new_engine(worker), [request])
    errors = (rows_of(completions) - reference_rows(folder, completions)).numpy()
    assert np.isfinite(errors).sum() >= 16
    assert np.nanmax(np.abs(errors)) < 1e-4
