"""Adapters in the Python API: identity, reuse, and what is refused."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save

from ferrule import EngineArgs, SamplingParams
from ferrule.api.engine_args import worker_config
from ferrule.lora.request import LoRARequest
from ferrule.models.config import ModelConfig
from ferrule.weights import peft
from ferrule.weights.peft_base import names_one_model
from ferrule.worker.memory_plan import memory_plan
from tests.lora.adapters import (
    assert_match_peft,
    changed,
    generate,
    rows_of,
    save_adapter,
    small_llm,
)
from tests.speculation.guessing import make_drafts_free
from tests.support.tiny_models import save_tiny

pytestmark = pytest.mark.xdist_group("lora")

EMBEDDING = "base_model.model.model.embed_tokens"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(llama):
    with small_llm(llama, max_cpu_loras=2) as llm:
        yield llm


def counter(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == name)


def test_a_cached_prefix_belongs_to_its_adapter(llm, llama, adapters):
    """All have one name, and the last has the first one's id too."""
    prompt, impostor = range(40, 90), replace(adapters[1], lora_int_id=1)
    first = [generate(llm, [each], prompt)[0] for each in (None, adapters[0], impostor)]
    assert [output.num_cached_tokens for output in first] == [0, 0, 0]
    assert_match_peft(llama, first)
    (again,) = generate(llm, [adapters[0]], prompt)
    assert again.num_cached_tokens == 48
    assert np.array_equal(rows_of(again), rows_of(first[1]))


def test_logits_are_bit_identical_however_they_are_scheduled(llm, llama, adapters, monkeypatch):
    batch, prompt = [None, *adapters, *adapters], range(100, 114)
    alone = [rows_of(generate(llm, [each], prompt, max_tokens=24)[0]) for each in batch]
    monkeypatch.setattr(peft, "_PIECE_BYTES", 4096)
    with small_llm(llama, num_gpu_blocks_override=7, max_num_batched_tokens=9) as crowded:
        outputs = generate(crowded, batch, prompt, max_tokens=24)
        assert counter(crowded, "vllm:num_preemptions") > 0
    assert all(np.array_equal(rows_of(a), b) for a, b in zip(outputs, alone, strict=True))
    with small_llm(llama, enable_lora=False) as plain:
        assert np.array_equal(rows_of(generate(plain, [None], prompt, max_tokens=24)[0]), alone[0])


@pytest.mark.parametrize("method", ["ngram", "draft model"])
def test_speculation_changes_nothing(llm, llama, adapters, monkeypatch, method):
    make_drafts_free(monkeypatch)
    config = (
        {"method": "ngram", "prompt_lookup_min": 1} if method == "ngram" else {"model": str(llama)}
    )
    params = {"max_tokens": 20, "allowed_token_ids": [3, 4, 5], "temperature": 1, "seed": 0}
    with small_llm(llama, speculative_config=config | {"num_speculative_tokens": 3}) as drafting:
        drafted = generate(drafting, [None, *adapters], **params)
        assert counter(drafting, "vllm:spec_decode_num_accepted_tokens") > 0
    for output, expected in zip(drafted, generate(llm, [None, *adapters], **params), strict=True):
        assert np.array_equal(rows_of(output), rows_of(expected))


def test_adding_listing_and_removing(llm, llama, adapters, tmp_path):
    engine, own = llm.llm_engine, replace(changed(tmp_path, adapters[0]), lora_int_id=9)
    assert all(engine.add_lora(each) for each in [*adapters, own])
    assert engine.list_loras() == {3, 9}  # as max_cpu_loras is 2

    before = rows_of(generate(llm, [own])[0])
    shutil.rmtree(tmp_path)
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=-1, ignore_eos=True)
    engine.add_request("open", {"prompt_token_ids": [*range(3, 23)]}, params, lora_request=own)
    assert [engine.remove_lora(9), engine.remove_lora(9)] == [True, False]
    assert engine.list_loras() == {3}
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert np.array_equal(rows_of(outputs[-1]), before)

    changed(tmp_path, adapters[1])  # trained further, and saved in the same place
    assert_match_peft(llama, generate(llm, [None, own]))


@pytest.mark.parametrize("changes", ["weights", "config", "format"])
def test_an_adapter_that_is_saved_again_is_read_again(llm, llama, adapters, tmp_path, changes):
    own, prompt = changed(tmp_path, adapters[0]), range(140, 190)
    (before,) = generate(llm, [own], prompt)
    weights = tmp_path / "adapter_model.safetensors"
    stamp, tensors = weights.stat(), {k: -v.flip(0) for k, v in load_file(weights).items()}
    if changes == "weights":  # as `cp -p` does it: the same file, size and time
        weights.write_bytes(save(tensors))
        os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    elif changes == "config":
        config = tmp_path / "adapter_config.json"
        config.write_text(config.read_text().replace('"lora_alpha": 12', '"lora_alpha": 21'))
    else:
        torch.save({k: v / 2 for k, v in tensors.items()}, weights.with_suffix(".bin"))
        weights.unlink()
    plain, after = generate(llm, [None, own], prompt)
    assert after.num_cached_tokens == 0
    assert not np.allclose(rows_of(after)[0], rows_of(before)[0], atol=0.01)
    assert_match_peft(llama, [plain, after])


def test_an_adapter_that_is_saved_while_it_is_read_is_refused(llm, adapters, tmp_path, monkeypatch):
    own, narrow = changed(tmp_path, adapters[0]), peft._narrow
    for write in (
        lambda: os.truncate(tmp_path / "adapter_model.safetensors", 0),
        lambda: os.utime(tmp_path / "adapter_config.json", (0, 0)),
    ):
        changed(tmp_path, adapters[0])
        monkeypatch.setattr(peft, "_narrow", lambda *a, w=write, **k: w() or narrow(*a, **k))
        assert "while it was read; try again" in refusal(llm, own)


def test_a_pinned_adapter_never_gets_other_weights(llm, adapters, tmp_path):
    own = changed(tmp_path, adapters[0])
    llm.llm_engine._inputs.adapters.pin(own)
    (before,) = generate(llm, [own])
    changed(tmp_path, adapters[1])
    assert np.array_equal(rows_of(*generate(llm, [own])), rows_of(before))
    llm.llm_engine.remove_lora(own.adapter_id)
    assert "changed since the start" in refusal(llm, own)


def test_a_plan_counts_the_slots(llama):
    def weight_bytes(**options):
        config = worker_config(EngineArgs(str(llama), device="cpu", dtype="float32", **options))
        return memory_plan(config, ModelConfig.load(config.source, {}), 2**30).weight_bytes

    inputs, outputs = 6 * 128 + 192, 3 * 128 + 2 * 64 + 2 * 192  # of a layer's seven matrices
    added = weight_bytes(enable_lora=True, max_loras=3, max_lora_rank=20) - weight_bytes()
    assert added == 2 * 3 * 24 * (inputs + outputs + 128 + 259) * 4  # with the embedding and head


def refusal(llm, adapter):
    with pytest.raises(ValueError, match=r"(?i)lora") as error:
        generate(llm, [None, adapter])
    assert not llm.llm_engine.has_unfinished_requests()
    assert generate(llm, [None])[0].finished
    return str(error.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["norm"]}, "a norm"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"r": 17}, "rank is 17 and max_lora_rank is 16"),
        ({"rank_pattern": {"up_proj": 32}}, "rank is 32 and max_lora_rank is 16"),
    ],
)
def test_what_peft_can_save_and_we_cannot_honour(llm, llama, tmp_path, options, words):
    assert words in refusal(llm, save_adapter(tmp_path, llama, **options))


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("llama", {"intermediate_size": 64}, "it is for this model"),
        ("llama", {"num_hidden_layers": 3}, "trained on this base model"),
        ("gpt2", {}, "trained on this base model"),
    ],
)
def test_another_models_adapter(llm, tmp_path, name, fields, words):
    other = save_tiny(tmp_path / "model", name, **fields)
    assert words in refusal(llm, save_adapter(tmp_path / "a", other))


def with_tensor(name, tensor):
    return {
        "tensors": lambda all: {k: v for k, v in (all | {name: tensor}).items() if v is not None}
    }


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"use_next_years": True, "peft_version": "1.0.0"}, "use_next_years"),
        (with_tensor("base_model.model.lm_head.weight", torch.ones(259, 128)), "trained in full"),
        (with_tensor(f"{EMBEDDING}.base_layer.weight", torch.ones(260, 128)), "is [260, 128]"),
        ({"r": 4}, "config and weights belong together"),
        ({"r": 0}, "a rank of 0"),
        ({"lora_alpha": "16"}, "'16' in lora_alpha"),
        ({"lora_alpha": float("nan")}, "nan in lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"alpha_pattern": [1]}, "alpha_pattern"),
        ({"tensors": lambda _: {}}, "no tensor"),
        (with_tensor(f"{Q}.lora_B.default.weight", torch.ones(128, 16)), "two names"),
        (with_tensor(f"{Q}.lora_B.weight", None), "only lora_A"),
        (with_tensor(f"{Q}.lora_B.weight", torch.tensor(1.0)), "its factors"),
        (with_tensor(f"{Q}.lora_B.weight", torch.full((128, 16), torch.nan)), "NaN"),
        (with_tensor(f"{Q}.lora_B.weight", torch.ones(128, 16).int()), "floating-point"),
        (with_tensor("model.layers.0.mlp.experts.1.w1.lora_A.weight", torch.ones(1)), "experts"),
    ],
)
def test_damaged_adapters(llm, adapters, tmp_path, change, words):
    assert words in refusal(llm, changed(tmp_path, adapters[0], **change))


def test_a_training_tools_own_notes_are_ignored(llm, adapters, tmp_path):
    notes = {"lorap_emb_lr": 1e-6, "training_config": {"epochs": 3}, "use_checkpointing": True}
    plain, noted = generate(llm, [adapters[0], changed(tmp_path, adapters[0], **notes)])
    assert plain.outputs[0].logprobs == noted.outputs[0].logprobs


@pytest.mark.parametrize(
    ("place", "added"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("base_model.model.", "_fsdp_wrapped_module."),
        (r"layers\.\d\.", "_checkpoint_wrapped_module."),
        (r"lora_\w*[AB]", ".default"),
    ],
)
def test_a_trainers_wrappers_in_names_are_ignored(llm, adapters, tmp_path, place, added):
    def rename(tensors):
        return {re.sub(place, rf"\g<0>{added}", name): x for name, x in tensors.items()}

    plain, wrapped = generate(llm, [adapters[2], changed(tmp_path, adapters[2], rename)])
    assert plain.outputs[0].logprobs == wrapped.outputs[0].logprobs


def test_an_adapter_for_another_base_is_warned_of(llm, adapters, tmp_path, caplog):
    for name in ("own", "other"):
        base = {"own": "someone/Llama-bnb-4bit", "other": "someone/Llama-Instruct"}[name]
        generate(llm, [changed(tmp_path / name, adapters[0], base_model_name_or_path=base)])
        assert ("was trained on" in caplog.text) == (name == "other")


@pytest.mark.parametrize(
    ("first", "second", "is_one"),
    [
        ("meta-llama/Llama-3.1-8B", "unsloth/Meta-Llama-3.1-8B-bnb-4bit", True),
        ("Qwen/Qwen3-8B", "someone/Qwen3-8B-GGUF:Q4_K_M", True),
        ("Qwen/Qwen3-8B", "/hub/models--Qwen--Qwen3-8B/snapshots/0a1b/", True),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct", False),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B", False),
    ],
)
def test_names_of_one_model(first, second, is_one):
    assert names_one_model(first, second) == is_one


def test_missing_and_corrupt_files(llm, adapters, tmp_path):
    adapter, weights = changed(tmp_path, adapters[0]), tmp_path / "adapter_model.safetensors"
    assert "is a file" in refusal(llm, replace(adapter, lora_path=weights))
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cut off" in refusal(llm, adapter)
    weights.unlink()
    assert "no adapter_model.safetensors" in refusal(llm, adapter)
    Path(tmp_path, "adapter_config.json").write_text("{")
    assert "not valid JSON" in refusal(llm, adapter)
    Path(tmp_path, "adapter_config.json").unlink()
    assert "no adapter_config.json" in refusal(llm, adapter)
    assert "no such folder" in refusal(llm, replace(adapter, lora_path=str(tmp_path / "absent")))


def test_an_adapter_by_its_name_on_the_hub(llm, llama, adapters, tmp_path, monkeypatch):
    """From the hub's cache, with the hub out of reach."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--owner--sql", "0" * 40
    shutil.copytree(adapters[1].path, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (expected,) = generate(llm, [adapters[1]])
    with small_llm(llama, download_dir=str(tmp_path)) as own:
        (named,) = generate(own, [LoRARequest("sql", 1, "owner/sql")])
        assert "no such folder" in refusal(own, LoRARequest("sql", 1, "adapters/sql"))
    assert np.array_equal(rows_of(named), rows_of(expected))


def test_bad_requests_and_arguments(llm, llama, adapters, tmp_path):
    assert "must be a LoRARequest" in refusal(llm, adapters[0].path)
    assert "lora_path" in refusal(llm, LoRARequest("a", 1))
    assert "at least 1" in refusal(llm, replace(adapters[0], lora_int_id=0))
    with small_llm(llama, enable_lora=False) as plain:
        assert "enable_lora=True" in refusal(plain, adapters[0])
    with small_llm(llama, dtype="float16") as narrow:
        assert "beyond float16" in refusal(narrow, changed(tmp_path, adapters[0], lora_alpha=1e9))
    with pytest.raises(ValueError, match="max_cpu_loras must be at least max_loras"):
        EngineArgs(max_loras=4, max_cpu_loras=2)
