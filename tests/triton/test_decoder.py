"""Whole models through the engine, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from ferrule.conformance import CHECKS
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.engine_checks import tolerance
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.scenarios import Traffic
from ferrule.conformance.target import Launch, running_worker
from ferrule.conformance.tiny_models import GPT_NEOX, QWEN2
from tests.support.logprobs import rows_of, small_worker
from tests.support.tiny_models import TINY_MODELS, reference_rows, save_tiny


@pytest.mark.parametrize(
    "launch",
    [
        Launch(replace(QWEN2, hidden_size=64, mlp_size=40, windows=(5, None)), "float16"),
        Launch(replace(GPT_NEOX, hidden_size=80, num_heads=1, num_kv_heads=1), "float32"),
    ],
    ids=lambda launch: launch.model.model_type,
)
def test_a_lowered_model(target, launch):
    worker = running_worker(target, launch)
    traffic, reference = Traffic(worker, "decoder"), ReferenceModel(launch.model)
    requests = [traffic.request(length, 2, logprobs=6) for length in (18, 1)]
    for completion in complete(new_engine(worker), requests):
        errors = np.stack(completion.rows) - reference.logprobs(completion.input_ids).numpy()[-2:]
        assert np.isfinite(errors).sum() == 12
        assert np.nanmax(np.abs(errors)) <= tolerance(launch.model, launch.dtype)


@pytest.mark.parametrize(
    "name",
    [
        "attention/block-edges/float16",
        "attention/latent-cache",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                *("attention/mixed-heads", "attention/latent", "attention/latent-unfused"),
                *("attention/chunks", "attention/sinks", "lower/op/value-norm", "lower/op/gain"),
            )
        ),
        pytest.param("attention/block-sizes", marks=pytest.mark.slow),
        "sampler/stale-state",
        "sampler/targets",
        "sampler/unsound-rows",
        "sampler/resolve",
    ],
)
def test_the_conformance_checks_that_the_interpreter_has_time_for(target, name):
    next(check for check in CHECKS if check.name == name).run(target)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_MODELS)
def test_each_family_is_fused_and_answers_as_transformers_does(target, tmp_path, name):
    """A window of 5 and a rope switch at 8 keep the interpreter's contexts short."""
    fields = TINY_MODELS[name][1]
    short = {"sliding_window": 5, "original_max_position_embeddings": 8}
    changes = {key: value for key, value in short.items() if key in fields}
    if name == "phimoe":
        changes["rope_scaling"] = fields["rope_scaling"] | {"original_max_position_embeddings": 8}
    folder = save_tiny(tmp_path, name, **changes)
    sizes = {"max_model_len": 16, "max_num_seqs": 2, "max_num_batched_tokens": 8}
    with small_worker(folder, target.device, **sizes) as worker:
        assert all(node.kernel for node in worker._runner.model.graph.nodes)
        request = Traffic(worker, name).request(7, 3, logprobs=8)
        completions = complete(new_engine(worker), [request])
    errors = (rows_of(completions) - reference_rows(folder, completions)).numpy()
    assert np.isfinite(errors).sum() >= 24
    assert np.nanmax(np.abs(errors)) < 1e-4
