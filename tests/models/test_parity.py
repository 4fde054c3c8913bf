"""Logprobs and greedy tokens against transformers. Pass -s or -v to see the errors.

An error is the largest difference over whole rows of logprobs, at prompt and decode positions.
"""

import shutil

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.hub import PYTHIA_14M, PYTHIA_160M, SMOL, model_folder
from tests.support.logprobs import (
    greedy_completions,
    random_prompts,
    rows_of,
    small_worker,
    transformers_rows,
)
from tests.support.tiny_models import save_random_model

pytestmark = pytest.mark.devices("cpu")

TEXTS = (
    "Why is the sky blue?",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if",
    "The ferry left the harbour at a quarter past six, carrying 214 passengers, two lorries and "
    "a crate of hens. By the time it reached the open sea the wind had turned to the north, and "
    "the captain, who had made the crossing for thirty years, decided to",
)
NUM_NEW_TOKENS = 16

LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
ON_GPU = {"pythia-14m", "llama-1b"}
FROM_HUB = {
    "smol": SMOL,
    "pythia-160m": PYTHIA_160M,
    "pythia-14m": PYTHIA_14M,
    "gpt2": "openai-community/gpt2",
}


@pytest.fixture
def model(name, device, tmp_path):
    """A folder and its prompts."""
    if name != "tiny-qwen2" and (name in ON_GPU) != (device == "cuda"):
        pytest.skip(f"{name} is for --device {'cuda' if name in ON_GPU else 'cpu'}")
    if name in FROM_HUB:
        folder = model_folder(FROM_HUB[name])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        yield folder, [tokenizer.encode(text).ids for text in TEXTS]
    elif name == "llama-1b":
        save_random_model(tmp_path, "llama", made_on="cuda", saved_as=torch.bfloat16, **LLAMA_1B)
        yield tmp_path, random_prompts(LLAMA_1B["vocab_size"], 6, 27, 60)
        shutil.rmtree(tmp_path)
    else:
        yield save_random_model(tmp_path, "qwen2"), random_prompts(259, 6, 27, 150)


def case(name, dtype):
    is_slow = name == "gpt2" and dtype != "float32"
    marks = [pytest.mark.gpu] * (name in ON_GPU) + [pytest.mark.slow] * is_slow
    marks += [pytest.mark.xdist_group(name)] * (name == "llama-1b")  # one at a time fits a GPU
    return pytest.param(name, dtype, marks=marks)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        case(name, dtype)
        for name in ("smol", "pythia-160m", "gpt2", "tiny-qwen2", *sorted(ON_GPU))
        for dtype in ("float32", "bfloat16", "float16")
    ],
)
def test_errors_are_no_worse_than_transformers_own(device, name, model, dtype, request):
    folder, prompts = model
    with small_worker(folder, device, dtype=dtype) as worker:
        completions = greedy_completions(worker, prompts, NUM_NEW_TOKENS)
    run_on = "cuda" if device == "cuda" else "cpu"
    wider = torch.float64 if dtype == "float32" else torch.float32
    truth = transformers_rows(folder, completions, wider, run_on=run_on)
    theirs = (
        transformers_rows(folder, completions, getattr(torch, dtype), run_on=run_on) - truth
    ).abs()
    ours = (rows_of(completions) - truth).abs()
    bound = max(1e-3, 3 * theirs.max()) if dtype == "float32" else 1.5 * theirs.max()

    # How far each greedy token falls short of the best one, which is 0 unless they differ.
    shortfalls = torch.cat(
        [
            rows[-NUM_NEW_TOKENS:].amax(1) - rows[range(-NUM_NEW_TOKENS, 0), each.output_ids]
            for each, rows in zip(
                completions, truth.split([len(each.rows) for each in completions]), strict=True
            )
        ]
    )
    report = (
        f"{device} {name} {dtype}: error {ours.max():.2e}, bound {bound:.2e}, transformers "
        f"{theirs.max():.2e}; mean {ours.mean():.2e} against {theirs.mean():.2e}; "
        f"{int((shortfalls == 0).sum())} of {len(shortfalls)} greedy tokens equal"
    )
    request.node.user_properties.append(("measured", report))
    assert ours.max() <= bound, report
    assert shortfalls.max() <= bound, report
