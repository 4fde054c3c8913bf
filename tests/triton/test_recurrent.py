"""The recurrent ops' kernels against their references, and whole hybrids against transformers."""

import numpy as np
import pytest

from ferrule.conformance import CHECKS
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.scenarios import Traffic
from tests.support.logprobs import rows_of, small_worker
from tests.support.tiny_models import TINY_HYBRIDS, reference_rows, save_tiny

QUICK = ("convolution/float16", "gated-delta/float32", "ssm-scan/float16")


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
