"""Each family against transformers, on a tiny random model, past its window and its rope switch."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ferrule.conformance.driver import complete, new_engine
from ferrule.models.config import ModelChoices, ModelConfig
from ferrule.models.zoo import FAMILIES, find_family
from ferrule.scheduling.request import Request
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import SamplerSettings
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker
from tests.support.text import sentencepiece_tokenizer
from tests.support.tiny_models import (
    SWITCH,
    TINY,
    TINY_HYBRIDS,
    TINY_MODELS,
    WINDOW,
    longrope,
    reference_rows,
    save_tiny,
)

pytestmark = pytest.mark.devices("cpu")

VOCAB_SIZE = TINY["vocab_size"]
LENGTHS = (100, 44, 13)  # in 8 more tokens, they stay past the switch, cross it, and stay short
SLIDING, FULL = "sliding_attention", "full_attention"


def requests(prompts, max_tokens=8):
    """With no prompt logprobs, which would bypass the prefix cache."""
    return [
        Request(
            request_id=str(index),
            prompt_ids=np.array(prompt, np.int32),
            settings=SamplerSettings(temperature=0),
            max_tokens=max_tokens,
            logprobs=VOCAB_SIZE,
        )
        for index, prompt in enumerate(prompts)
    ]


def assert_right(folder, completions):
    assert (rows_of(completions) - reference_rows(folder, completions)).abs().max() < 1e-4


def run(folder, device, **settings):
    with small_worker(folder, device, enforce_eager=True, **settings) as worker:
        return greedy_completions(worker, random_prompts(VOCAB_SIZE, *LENGTHS), 8)


def rewrite_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file({name: t.clone() for name, t in change(load_file(path)).items()}, path)


def test_the_table_has_every_text_family():
    with_towers = {"gemma3", "gemma4", "idefics3", "mistral3", "phi3_v", "qwen3_5", "qwen3_5_moe"}
    with_towers |= {"llama4", "qwen3_vl", "qwen3_vl_moe", "gemma4_unified", "gemma4_unified_text"}
    assert {
        kind for kind, _ in (TINY_MODELS | TINY_HYBRIDS).values()
    } == FAMILIES.keys() - with_towers - {"ministral3"}  # tests/vision has these


@pytest.mark.parametrize("name", TINY_MODELS)
class TestFamily:
    @pytest.mark.parametrize("respelt", [False, True], ids=["as-published", "as-saved-today"])
    def test_every_position(self, device, tmp_path, name, respelt):
        folder = save_tiny(tmp_path, name, respelt=respelt)
        assert_right(folder, run(folder, device))

    def test_chunked_preempted_and_from_the_prefix_cache(self, device, tmp_path, name):
        folder, prompts = save_tiny(tmp_path, name), random_prompts(VOCAB_SIZE, *LENGTHS)
        with small_worker(folder, device, enforce_eager=True, block_size=16) as worker:
            engine = new_engine(worker, max_num_tokens=11)
            completions = complete(engine, requests(prompts))
            assert engine.stats().num_steps > sum(LENGTHS) // 11

            again = complete(engine, requests(prompts))
            assert [each.num_cached_tokens for each in again] == [96, 32, 0]

            # In each group the three start with a block each, and soon need two.
            engine = new_engine(worker, num_blocks=5, prefix_caching=False)
            crowded = complete(engine, requests(random_prompts(VOCAB_SIZE, 15, 14, 13), 40))
            assert engine.stats().num_preemptions > 0
        assert_right(folder, completions + again + crowded)

    @pytest.mark.slow
    def test_with_static_shapes(self, tmp_path, name):
        assert_right_with_static_shapes(save_tiny(tmp_path, name))

    def test_bfloat16_is_as_close_as_in_transformers(self, device, tmp_path, name):
        """By the median, as a rounding that swaps two experts moves a whole row."""
        folder = save_tiny(tmp_path, name)
        completions = run(folder, device, dtype="bfloat16")
        truth = reference_rows(folder, completions)
        theirs = reference_rows(folder, completions, torch.bfloat16)
        assert (rows_of(completions) - truth).abs().median() < 1.5 * (theirs - truth).abs().median()


def assert_right_with_static_shapes(folder):
    sizes = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    with small_worker(folder, "static", **sizes) as worker:
        completions = greedy_completions(worker, random_prompts(VOCAB_SIZE, 44, 13), 8)
        assert worker.num_late_compilations() == 0
    assert_right(folder, completions)


@pytest.mark.parametrize("name", ["gemma3", "opt-350m", "phimoe"])
def test_the_most_unusual_with_static_shapes(tmp_path, name):
    assert_right_with_static_shapes(save_tiny(tmp_path, name))


VARIANTS = {
    "mistral": {
        "no-window": {"sliding_window": None},
        "layer-types": {"layer_types": [FULL, SLIDING], "head_dim": 32},
        "wide-heads": {"head_dim": 48},
    },
    "qwen3": {
        "bias-and-window": {"attention_bias": True, **TINY_MODELS["qwen2"][1]},
        "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **SWITCH}},
    },
    "gemma2": {
        "no-caps": {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        "layer-types": {"layer_types": [FULL, SLIDING], "attention_bias": True},
        "only-hidden-activation-counts": {"hidden_act": "gelu", "hidden_activation": "silu"},
    },
    "gemma3": {
        "layer-types": {"layer_types": [FULL, SLIDING, FULL]},
        "capped-logits": {"final_logit_softcapping": 4.0, "rope_scaling": None},
        "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **SWITCH}},
    },
    "phi3": {
        "4k": {"rope_scaling": None},
        "published-head-size": {"hidden_size": 384, "rope_scaling": longrope(num_pairs=48)},
        "factor": {"rope_scaling": longrope(factor=32.0)},
        "gain": {"rope_scaling": longrope(attention_factor=0.8)},
    },
    "opt": {
        "no-final-norm": {"_remove_final_layer_norm": True},
        "no-biases": {"enable_bias": False, "activation_function": "gelu"},
        "projected-and-untied": {"word_embed_proj_dim": 64, "tie_word_embeddings": False},
    },
    "gpt2": {
        "unscaled": {"scale_attn_weights": False},
        "by-depth": {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.01},
        "default-inner-size": {"n_inner": None, "tie_word_embeddings": False},
    },
    "mixtral": {"all-experts": {"num_experts_per_tok": 4, "sliding_window": None}},
    "qwen3_moe": {
        "unnormalised": {"norm_topk_prob": False},
        "every-second-layer": {"decoder_sparse_step": 2, "mlp_only_layers": []},
        "window": {"use_sliding_window": True, **WINDOW},
    },
    "phimoe": {"plain": {"rope_scaling": None, "router_jitter_noise": 0.01, **WINDOW}},
}


@pytest.mark.parametrize(("name", "variant"), [(n, v) for n in VARIANTS for v in VARIANTS[n]])
def test_variant(device, tmp_path, name, variant):
    folder = save_tiny(tmp_path, name, **VARIANTS[name][variant])
    assert_right(folder, run(folder, device))


def test_su_is_longropes_old_name(device, tmp_path):
    """transformers 5.17 cannot read it, so it gets the new one."""
    folder = save_tiny(tmp_path, "phi3", rope_scaling=longrope())
    config = (path := folder / "config.json").read_text()
    assert '"longrope"' in config
    path.write_text(config.replace('"longrope"', '"su"'))
    completions = run(folder, device)
    (saved := sentencepiece_tokenizer()).wrapped.save_pretrained(folder)
    loaded = Tokenizer.load(ModelSource(str(folder)), trust_remote_code=False)
    assert loaded.wrapped("Hi a").input_ids == saved.wrapped("Hi a").input_ids
    path.write_text(config)
    assert_right(folder, completions)


def test_gemma3_in_its_published_pattern_is_as_close_as_transformers(device, tmp_path):
    """Rounding grows with depth: at seven layers, transformers' own float32 passes 1e-4."""
    folder = save_tiny(tmp_path, "gemma3", num_hidden_layers=7, sliding_window_pattern=6)
    completions = run(folder, device)
    truth = reference_rows(folder, completions)
    ours, theirs = rows_of(completions), reference_rows(folder, completions, torch.float32)
    assert (ours - truth).abs().max() < 3 * (theirs - truth).abs().max()


@pytest.mark.parametrize(("name", "prefix"), [("opt", "model."), ("gpt2", "transformer.")])
def test_tensors_with_no_prefix(device, tmp_path, name, prefix):
    folder = save_tiny(tmp_path, name)
    assert all(key.startswith(prefix) for key in load_file(folder / "model.safetensors"))
    rewrite_tensors(folder, lambda held: {k.removeprefix(prefix): t for k, t in held.items()})
    assert_right(folder, run(folder, device))


@pytest.mark.parametrize(
    ("name", "published", "stacked"),
    [
        ("mixtral", "block_sparse_moe.experts.3.w3.weight", "mlp.gate.weight"),
        ("phimoe", "block_sparse_moe.gate.weight", "mlp.router.weight"),
        ("qwen3_moe", "mlp.experts.7.up_proj.weight", "mlp.experts.gate_up_proj"),
    ],
)
def test_the_two_spellings_are_the_two_layouts_of_experts(tmp_path, name, published, stacked):
    for respelt, tensor in ((False, published), (True, stacked)):
        folder = save_tiny(tmp_path / str(respelt), name, respelt=respelt)
        assert f"model.layers.0.{tensor}" in load_file(folder / "model.safetensors")


@pytest.mark.parametrize("layout", ["published", "saved", "saved-as-held"])
def test_gemma3_runs_without_its_tower(device, tmp_path, layout):
    text = save_tiny(tmp_path / "text", "gemma3")
    text_config = json.loads((text / "config.json").read_text())
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text_config, vision_config={**tower, "num_hidden_layers": 1}
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    weights = load_file(text / "model.safetensors")
    model.model.language_model.load_state_dict(
        {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    )
    folder = tmp_path / "whole"
    model.save_pretrained(folder, save_original_format=layout != "saved-as-held")
    if layout == "published":
        fields = {"model_type": "gemma3", "text_config": text_config, "vision_config": tower}
        (folder / "config.json").write_text(json.dumps(fields))
        own = {f"language_model.{name}": tensor for name, tensor in weights.items()}
        rewrite_tensors(
            folder, lambda held: own | {k: t for k, t in held.items() if "language" not in k}
        )
    assert any("vision_tower" in name for name in load_file(folder / "model.safetensors"))
    assert_right(text, run(folder, device, language_model_only=True))


def test_divisors_can_stand_for_a_llama3_scaling(device, tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SWITCH}
    folder = save_tiny(tmp_path, "llama", rope_scaling={"rope_type": "llama3", **scaling})
    scaled = transformers.AutoModel.from_pretrained(folder).rotary_emb.inv_freq
    divisors = (10_000 ** -(torch.arange(16) / 16) / scaled).tolist()
    overrides = {"rope_scaling": {"rope_type": "divisors", "divisors": divisors}}
    assert_right(folder, run(folder, device, hf_overrides=overrides))


class TestLongrope:
    @pytest.mark.parametrize("length", [47, 48, 49])
    def test_each_token_is_that_of_a_fresh_pass_over_all_before_it(self, device, tmp_path, length):
        folder = save_tiny(tmp_path, "phi4-mini")
        with small_worker(folder, device, enforce_eager=True) as worker:
            [got] = complete(new_engine(worker), requests(random_prompts(VOCAB_SIZE, length), 4))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        for end, row in enumerate(rows_of([got]), length):
            logits = model(torch.tensor([got.input_ids[:end]]), use_cache=False).logits[0, -1]
            assert (row - logits.log_softmax(-1)).abs().max() < 1e-4

    def test_short_and_long_sequences_share_no_blocks(self, device, tmp_path):
        folder, [prompt] = save_tiny(tmp_path, "phi4-mini"), random_prompts(VOCAB_SIZE, 70)
        with small_worker(folder, device, enforce_eager=True, block_size=16) as worker:
            engine = new_engine(worker)
            got = [complete(engine, requests([prompt[:n]], 2))[0] for n in (40, 70, 35, 60)]
        assert [each.num_cached_tokens for each in got] == [0, 0, 32, 48]
        assert_right(folder, got)

    def test_a_context_that_ends_at_the_switch_has_none(self, device, tmp_path):
        folder = save_tiny(tmp_path, "phi3")
        with small_worker(folder, device, max_model_len=48, block_size=16) as worker:
            assert worker.info.rope_switch is None
            assert_right(folder, greedy_completions(worker, random_prompts(VOCAB_SIZE, 40), 8))


class TestWindows:
    def test_a_long_generation_holds_few_blocks(self, device, tmp_path):
        folder = save_tiny(tmp_path, "mistral")
        with small_worker(folder, device, enforce_eager=True, block_size=16) as worker:
            engine, most = new_engine(worker), 0
            engine.add(requests([[1, 2, 3]], 240)[0])
            while engine.has_unfinished:
                engine.step()
                most = max(most, engine.stats().num_used_blocks)
            assert engine.stats().num_generated_tokens == 240
        assert 2 <= most <= 4  # of the 16 that it has filled

    def test_disabling_them_ends_the_context_at_the_window(self, device, tmp_path):
        folder = save_tiny(tmp_path, "gemma2")
        settings = {"disable_sliding_window": True, "enforce_eager": True}
        with small_worker(folder, device, max_model_len=None, **settings) as worker:
            assert worker.info.max_model_len == 20
            assert not any(worker.info.windows)
            assert_right(folder, greedy_completions(worker, random_prompts(VOCAB_SIZE, 12), 8))
        with pytest.raises(ValueError, match=r"max_model_len=21 exceeds .* 20 tokens"):
            small_worker(folder, device, max_model_len=21, **settings)

    @pytest.mark.parametrize("is_disabled", [False, True])
    def test_one_that_holds_the_whole_context_is_none(self, is_disabled):
        fields = {"model_type": "phi3", **TINY, "sliding_window": 512}
        family = find_family(
            ModelConfig("tiny", fields, ModelChoices(disable_sliding_window=is_disabled))
        )
        assert family.outline.attention[0].spec.cache.window is None
        assert (family.max_positions, family.outline.max_positions) == (256, None)
