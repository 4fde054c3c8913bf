"""The ops' references, which a backend gets by declaring the feature, and their checks."""

from dataclasses import replace

import numpy as np
import pytest

from ferrule.backend import Buckets, Pool, PoolSpec, RaggedAttend, Shape
from ferrule.conformance import CHECKS, Target
from ferrule_static.backend import StaticBackend
from ferrule_static.graphs import StrictGraphs
from tests.pooling import tiny

BY_NAME = {check.name: check for check in CHECKS if check.capability == "pooling"}


@pytest.fixture(autouse=True)
def _declared(monkeypatch):
    monkeypatch.setattr(StaticBackend, "features", StaticBackend.features | {"pooling"})


def test_the_references_conform():
    with Target("static") as target:
        for check in BY_NAME.values():
            check.run(target)


def test_the_references_conform_in_padded_steps_of_static_shapes(monkeypatch):
    """As under `Handles`, but with no export."""
    monkeypatch.setattr(StaticBackend, "pads_pooling", True)
    shapes = [Shape(160, 8, 160, 0, 0), Shape(600, 600, 600, 0, 0)]
    monkeypatch.setattr(StrictGraphs, "buckets", lambda _: Buckets(shapes))
    test_the_references_conform()


def test_a_model_runs_on_the_references(tmp_path):
    model = tiny.save(tmp_path, "mpnet")
    with tiny.start(tmp_path, "static") as llm:
        got = tiny.rows(llm.embed(tiny.TEXTS))
    expected = [tiny.forward(model, text).mean(0) for text in tiny.TEXTS]
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("attention/float32", lambda op: RaggedAttend(replace(op.spec, is_causal=True))),
        ("attention/causal", lambda op: RaggedAttend(replace(op.spec, is_causal=False))),
        ("attention/window", lambda op: RaggedAttend(replace(op.spec, window=op.spec.window + 1))),
        ("attention/soft-cap", lambda op: RaggedAttend(replace(op.spec, soft_cap=None))),
        ("attention/bias", lambda op: RaggedAttend(op.spec, op.bias.flip(1))),
        ("weighted-mean", lambda op: Pool(PoolSpec(mode="mean"))),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, name, fault):
    def lower(self, module, setup):
        return fault(module) if isinstance(module, RaggedAttend | Pool) else module

    monkeypatch.setattr(StaticBackend, "lower", lower)
    with Target("static") as target, pytest.raises(AssertionError, match="is off by"):
        BY_NAME[f"pooling/{name}"].run(target)
