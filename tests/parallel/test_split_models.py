"""A model split over ranks answers as the whole one does, which transformers has checked."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.gguf import files
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.tiny_models import TINY_MODELS, save_tiny

EXACT = {"backend_options": {"quantize_activations": False}}
QUANTISED = ["q8_0 at load", "q8_0 file", "k-quant file", "requantised file"]
NAMES = [*TINY_MODELS, *QUANTISED, "static"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    jobs = {name: job(save_tiny(root / name, name)) for name in TINY_MODELS}
    jobs["static"] = job(root / "phimoe", device="static")

    # Heads of 16 and an MLP of two blocks, so that both kinds of product straddle blocks.
    narrow = save_tiny(root / "narrow", "llama", hidden_size=64, intermediate_size=64)
    jobs["q8_0 at load"] = job(narrow, options={"quantization": "q8_0", **EXACT})
    metadata, tensors = files.converted(narrow)
    for name, kind in (("q8_0 file", Type.Q8_0), ("requantised file", Type.Q4_1)):
        path = files.write(root / f"{kind.name}.gguf", metadata, files.stored_as(tensors, kind))
        jobs[name] = job(path, options=EXACT)

    jobs["bfloat16"] = job(root / "gemma3", dtype="bfloat16")
    jobs["bfloat16 file"] = job(root / "Q8_0.gguf", dtype="bfloat16", options=EXACT)

    wide = save_tiny(root / "wide", "llama", hidden_size=256, intermediate_size=512)
    metadata, tensors = files.converted(wide)
    for seed, (name, tensor) in enumerate(tensors.items()):
        if tensor.ndim == 2:
            kind = Type.Q6_K if "attn_v" in name or "ffn_down" in name else Type.Q4_K
            tensors[name] = files.random_blocks(kind, *tensor.shape, seed), kind
    jobs["k-quant file"] = job(files.write(root / "k.gguf", metadata, tensors), options=EXACT)
    return jobs


@pytest.fixture(
    scope="module",
    params=[
        (3, 1),
        (1, 2),
        pytest.param((2, 2), marks=pytest.mark.slow),
        pytest.param((4, 1), marks=pytest.mark.slow),
    ],
    ids="{0[0]} ranks, {0[1]} stages".format,
)
def outcomes(request, jobs):
    tensor_size, num_stages = request.param
    return run_split(jobs, tensor_size=tensor_size, num_stages=num_stages)


@pytest.fixture(scope="module")
def whole(jobs):
    return {name: run_alone(config) for name, config in jobs.items()}


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_and_seeded_samples_are_those_of_one_rank(outcomes, whole, name):
    assert_same(outcomes[name], whole[name])
    assert all(np.array_equal(each.logprobs, outcomes[name][0].logprobs) for each in outcomes[name])


@pytest.mark.parametrize(
    ("name", "exact"), [("bfloat16", "gemma3"), ("bfloat16 file", "q8_0 file")]
)
def test_ranks_round_about_as_much_as_one_does(outcomes, whole, name, exact):
    def error(outcome):  # of the prompt's rows, which follow the same tokens in all
        return np.sqrt(np.mean((outcome.logprobs - whole[exact].logprobs)[:43] ** 2))

    assert 0 < error(outcomes[name][0]) < 3 * error(whole[name])
    assert all(each.token_ids == outcomes[name][0].token_ids for each in outcomes[name])
