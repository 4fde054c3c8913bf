"""A drafter guesses with a large head rounded. Here every head counts as large."""

# ruff: noqa: F401, F811 - fixtures of other files

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import EngineArgs, SamplingParams
from ferrule.api.engine_args import worker_config
from ferrule.models.config import ModelConfig
from ferrule.worker.memory_plan import memory_plan
from ferrule.worker.resolve import model_choices
from tests.speculation import drafters
from tests.speculation.drafters import assert_drafted_as, record_drafts
from tests.speculation.guessing import ON_A_GPU
from tests.speculation.test_drafters import (
    MTP,
    OPTIONS,
    _long_drafts,
    assert_sampled_as_transformers_does,
    check,
    eagle3,
    llama,
    pair,
    start,
    with_mtp,
)

EXACT = {"backend_options": {"quantize_activations": False}}


def round_every_head(monkeypatch, *, is_tall=True):
    monkeypatch.setattr("ferrule.weights.convert._TALL", 1 if is_tall else 3)
    monkeypatch.setattr("ferrule.weights.convert._WORTH_ROUNDING", 1)


def rounded(reference, name="Q4_0"):
    """By GGUF's own library."""
    kind = gguf.GGMLQuantizationType[name]
    blocks = gguf.quants.quantize(reference.head.numpy(), kind)
    reference.head = torch.from_numpy(gguf.quants.dequantize(blocks, kind))
    return reference


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
def test_the_guesses_are_the_rounded_heads_and_the_answers_the_models(pair, monkeypatch, name):
    round_every_head(monkeypatch, is_tall=name == "Q4_0")
    folder, config, reference = pair
    check(folder, config, rounded(reference(), name), monkeypatch, **EXACT)


def check_a_rounded_heads_renewal(folder, monkeypatch, *, is_tied=False, **options):
    round_every_head(monkeypatch)
    old, new = (
        drafters.save_with_mtp(folder / name, "qwen3_5", tie_word_embeddings=is_tied)
        for name in ("old", "new")
    )
    tensors = load_file(old / "model.safetensors")
    (name,) = [x for x in tensors if ("embed_tokens" if is_tied else "lm_head") in x]
    save_file(changed := tensors | {name: tensors[name].flip(0)}, new / "model.safetensors")
    drafts = record_drafts(monkeypatch, with_logits=False)

    def assert_is(folder):
        drafts.clear()
        llm.llm_engine._core.clear()
        params = SamplingParams(max_tokens=7, seed=0, temperature=2, ignore_eos=True)
        (output,) = llm.generate([[5, 7]], params, use_tqdm=False)
        assert drafts
        assert_drafted_as(references[folder], drafts)
        assert_sampled_as_transformers_does(folder, output)

    references = {each: rounded(drafters.MTPReference(each)) for each in (old, new)}
    with start(old, MTP, **options) as llm:
        llm.sleep()
        llm.wake_up()
        assert_is(old)
        llm.update_weights({name: changed[name]})
        assert_is(new)
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(tensors)
        assert_is(old)


@pytest.mark.parametrize(
    "options",
    [EXACT, EXACT | {"is_tied": True}, pytest.param(ON_A_GPU, marks=pytest.mark.gpu)],
    ids=["own", "tied", "cuda"],
)
def test_a_shared_heads_copy_follows_sleep_and_updates(tmp_path, monkeypatch, options):
    check_a_rounded_heads_renewal(tmp_path, monkeypatch, **options)


def test_a_plan_counts_a_copy_only_of_a_shared_head(pair, monkeypatch):
    def weight_bytes():
        config = worker_config(EngineArgs(str(folder), speculative_config=method, **OPTIONS))
        model = ModelConfig.load(config.source, {}, model_choices(config))
        return memory_plan(config, model, 2**30).weight_bytes

    folder, method, reference = pair
    head, unrounded = reference().head, weight_bytes()
    round_every_head(monkeypatch)
    freed = 0 if method is MTP else head.nbytes
    assert weight_bytes() == unrounded + head.numel() * 18 // 32 - freed
