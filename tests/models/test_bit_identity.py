"""On the CPU, with no flag, a real model's logits do not depend on how a sequence was scheduled."""

import numpy as np
import pytest

from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.scenarios import Traffic
from tests.support.hub import PYTHIA_160M, SMOL, model_folder
from tests.support.logprobs import small_worker

pytestmark = pytest.mark.devices("cpu")

CASES = {"smol": (SMOL, "bfloat16"), "pythia-160m": (PYTHIA_160M, "float32")}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"bits-{name}")) for name in CASES],
)
def worker(device, request):
    if device != "cpu":
        pytest.skip("other backends promise this with deterministic=True, which conformance checks")
    name, dtype = CASES[request.param]
    with small_worker(model_folder(name), device, dtype=dtype, block_size=16) as worker:
        yield worker


@pytest.fixture(scope="module")
def alone(worker):
    """Each prompt ends a few tokens short of the edge of a block."""
    traffic = Traffic(worker, "bit identity")
    requests = [traffic.request(length, 8) for length in (45, 12, 28)]
    return [complete(new_engine(worker), [request])[0] for request in requests]


def assert_same_bits(engine, alone):
    completions = complete(engine, [each.request for each in alone])
    for got, expected in zip(completions, alone, strict=True):
        assert got.output_ids == expected.output_ids
        assert np.isfinite(got.rows).all()
        assert np.stack(got.rows).tobytes() == np.stack(expected.rows).tobytes()
    return completions


def test_batched(worker, alone):
    engine = new_engine(worker)
    assert_same_bits(engine, alone)
    assert engine.stats().num_steps == 8


def test_chunked(worker, alone):
    engine = new_engine(worker, max_num_tokens=7)
    assert_same_bits(engine, alone)
    assert engine.stats().num_steps > (45 + 12 + 28) // 7


def test_preempted(worker, alone):
    engine = new_engine(worker, num_blocks=8, prefix_caching=False)
    assert_same_bits(engine, alone)
    assert engine.stats().num_preemptions > 0


def test_from_the_prefix_cache(worker, alone):
    engine = new_engine(worker)
    complete(engine, [each.request for each in alone])
    assert [each.num_cached_tokens for each in assert_same_bits(engine, alone)] == [32, 0, 16]
