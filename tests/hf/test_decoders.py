"""Decoders outside the zoo, against transformers' own uncached, unbatched pass."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import LLM, SamplingParams
from ferrule.cli import main
from ferrule.models.config import ModelConfig
from ferrule.models.zoo import FAMILIES, find_family
from ferrule.weights.source import ModelSource
from tests.support.logprobs import (
    greedy_completions,
    random_prompts,
    rows_of,
    small_worker,
    transformers_rows,
)
from tests.support.tiny_models import TINY, save_random_model

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
OUTSIDE = {
    "granite": {"attention_multiplier": 0.3, "logits_scaling": 2.0, "tie_word_embeddings": True},
    "starcoder2": {"sliding_window": 20},
    "olmo3": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "stablelm": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "deepseek_v3": LATENT,
}
INSIDE = {
    "gemma2": {"sliding_window": 20, "head_dim": 32, "attn_logit_softcapping": 2.0},
    "gpt2": {},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("foreign")

    def save(model_type):
        folder, fields = root / model_type, (OUTSIDE | INSIDE)[model_type]
        return (
            folder if folder.exists() else save_random_model(folder, model_type, **TOKENS, **fields)
        )

    return save


def answers(folder, device="cpu", **settings):
    """The prompts are chunked, share steps, and pass the windows."""
    with small_worker(folder, device, max_num_batched_tokens=32, **settings) as worker:
        completions = greedy_completions(worker, random_prompts(259, 50, 7, 33), 4)
        assert worker.num_late_compilations() == 0
        return completions


def plain_rows(folder, completions, dtype=torch.float32):
    return transformers_rows(folder, completions, dtype, attn_implementation="eager")


def family_of(model_type, **fields):
    return find_family(ModelConfig("mine", {"model_type": model_type, **TINY, **TOKENS, **fields}))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("model_type", [*OUTSIDE, *INSIDE])
def test_logprobs_are_those_of_transformers(saved, model_type, device):
    assert (model_type in FAMILIES) == (model_type in INSIDE)
    model_impl = "transformers" if model_type in INSIDE else "auto"
    completions = answers(saved(model_type), device, model_impl=model_impl)
    expected = plain_rows(saved(model_type), completions)
    torch.testing.assert_close(rows_of(completions), expected, atol=2e-4, rtol=0)


def test_steps_keep_the_rules_of_a_chip_with_static_shapes(saved):
    completions = answers(saved("olmo3"), "static", max_model_len=64, max_num_seqs=4)
    expected = plain_rows(saved("olmo3"), completions)
    torch.testing.assert_close(rows_of(completions), expected, atol=2e-4, rtol=0)


def test_bfloat16_costs_no_more_than_it_does_in_transformers(saved):
    folder = saved("starcoder2")
    completions = answers(folder, dtype="bfloat16")
    exact = plain_rows(folder, completions)
    rounding = (plain_rows(folder, completions, torch.bfloat16) - exact).square().mean().sqrt()
    assert (rows_of(completions) - exact).square().mean().sqrt() < 1.5 * rounding


def test_the_backend_computes_the_products_and_only_the_wanted_logits(saved):
    with small_worker(saved("granite"), "cpu") as worker:
        decoder = worker._runner._model.decoder
        kinds = [type(module).__name__ for module in decoder.modules()]
        assert (kinds.count("NativeLayer"), kinds.count("Linear")) == (2 * 7 + 1, 0)
        sizes = []
        decoder.model.lm_head.linear.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
        worker._runner.dummy_run(worker.info.limits.shape(100, 3))
        assert sizes == [3]


def test_the_backend_computes_the_experts_too(saved):
    with small_worker(saved("deepseek_v3"), "cpu") as worker:
        left = [name for name, _ in worker._runner._model.decoder.named_parameters()]
    assert [name for name in left if "norm" not in name] == [
        "model.model.embed_tokens.weight",
        "model.model.layers.1.mlp.gate.weight",
    ]


def scores(folder, **options):
    options = {"device": "cpu", "dtype": "float32", "max_num_seqs": 2, **options}
    with LLM(folder, skip_tokenizer_init=True, max_model_len=64, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, prompt_logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": list(range(40))}, params, use_tqdm=False)
    logprobs = [row[index].logprob for index, row in enumerate(output.prompt_logprobs) if row]
    return torch.tensor(logprobs), output.outputs[0].token_ids


def test_quantization_rounds_the_products(saved):
    (rounded, _), (exact, _) = (
        scores(saved("granite"), quantization="q8_0"),
        scores(saved("granite")),
    )
    assert 1e-4 < (rounded - exact).abs().mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "size"), [("olmo3", 3), ("deepseek_v3", 2)])
def test_ranks_share_the_products_and_the_heads(saved, model_type, size):
    split, token_ids = scores(saved(model_type), tensor_parallel_size=size)
    whole, expected_ids = scores(saved(model_type))
    torch.testing.assert_close(split, whole, atol=1e-5, rtol=0)
    assert token_ids == expected_ids


@pytest.mark.slow
def test_a_pipeline_is_refused(saved):
    with pytest.raises(ValueError, match="set pipeline_parallel_size to 1"):
        scores(saved("granite"), pipeline_parallel_size=2)


def test_scale_window_and_cap_are_each_layers_own():
    config = {"model_type": "vaultgemma", **TINY, "num_key_value_heads": 2, "head_dim": 16}
    given = {"sliding_window": 4096, "max_position_embeddings": 8192, "query_pre_attn_scalar": 25}
    family = find_family(ModelConfig("mine", config | given | {"attn_logit_softcapping": 30.0}))
    found = [(a.scale, a.cache.window, a.cache.soft_cap) for a in family.attention]
    assert found == [(0.2, 4096, 30.0), (0.2, None, 30.0)]
    assert (family.max_positions, family.can_be_captured) == (8192, True)


def test_a_model_that_waits_for_values_is_not_captured():
    assert not family_of("deepseek_v3", **LATENT).can_be_captured


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gpt_oss", {"num_local_experts": 4, "num_key_value_heads": 2}, "attention sinks"),
        ("mamba", {}, "state-space"),
        ("lfm2", {"full_attn_idxs": [1], "num_key_value_heads": 2}, "convolution layers"),
        ("bert", {}, "bidirectional"),
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "no causal language model"),
        ("openai-gpt", {}, "do not call transformers' AttentionInterface"),
        ("llama4_text", {"attention_chunk_size": 64, "num_key_value_heads": 2}, "chunked"),
        ("granite", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
        (
            "granite",
            {
                "rope_scaling": {
                    "rope_type": "longrope",
                    "short_factor": [1.0] * 16,
                    "long_factor": [2.0] * 16,
                    "original_max_position_embeddings": 128,
                }
            },
            "longest position",
        ),
        ("granite", {"hidden_size": "wide"}, "hidden_size"),
        ("unheard_of", {}, "does not know that model_type"),
    ],
)
def test_what_would_answer_wrongly_is_refused_from_its_config(model_type, fields, cause):
    with pytest.raises(ValueError, match=f"cannot run 'mine' .*'{model_type}'.*{cause}"):
        family_of(model_type, **fields)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "to no purpose, extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "another shape"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "not numbers"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(saved, tmp_path, change, problem):
    tensors = {k: v.clone() for k, v in load_file(saved("granite") / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((saved("granite") / "config.json").read_text())
    with pytest.raises(ValueError, match=problem):
        small_worker(tmp_path, "cpu")


@pytest.mark.parametrize("model_impl", ["transformers", "ferrule"])
def test_a_running_model_does_not_follow_its_file(saved, tmp_path, model_impl):
    folder = shutil.copytree(saved("gpt2"), tmp_path / "model")
    with small_worker(folder, "cpu", model_impl=model_impl) as worker:
        before = rows_of(greedy_completions(worker, random_prompts(259, 7), 2))
        with (folder / "model.safetensors").open("r+b") as file:
            file.write(bytes((folder / "model.safetensors").stat().st_size))
        assert torch.equal(rows_of(greedy_completions(worker, random_prompts(259, 7), 2)), before)


@pytest.mark.parametrize("model_impl", ["transformers", "ferrule"])
def test_gemma_never_runs_in_float16(saved, model_impl):
    with pytest.raises(ValueError, match="overflow float16; use dtype='bfloat16'"):
        small_worker(saved("gemma2"), "cpu", dtype="float16", model_impl=model_impl)
    saved_so = {"dtype": "auto", "hf_overrides": {"dtype": "float16"}}
    with small_worker(saved("gemma2"), "cpu", model_impl=model_impl, **saved_so) as worker:
        assert worker.info.dtype == "bfloat16"


def test_deterministic_is_refused(saved):
    with pytest.raises(ValueError, match="deterministic=False"):
        small_worker(saved("granite"), "cpu", deterministic=True)


def test_random_weights_need_only_a_config(saved, tmp_path):
    (tmp_path / "config.json").write_text((saved("granite") / "config.json").read_text())
    first, again = (rows_of(answers(tmp_path, load_format="dummy")) for _ in range(2))
    assert first.isfinite().all()
    assert first.std(0).min() > 0
    assert torch.equal(first, again)


def test_plan_counts_the_weights_from_the_config(saved):
    from ferrule.api.engine_args import EngineArgs, worker_config
    from ferrule.worker.forecast import forecast

    folder = saved("granite")
    config = worker_config(EngineArgs(folder, device="cpu", dtype="float32"))
    planned = forecast(config, ModelConfig.load(ModelSource(str(folder)), {}), 2**32)
    stored = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    assert planned.weight_bytes == pytest.approx(stored, rel=0.001)


def test_plan_refuses_a_model_that_needs_values(tmp_path, capsys):
    config = {"model_type": "deepseek_v3", **TINY, **LATENT}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--device", "cpu", "--device-memory", "8GiB"]) == 1
    assert "cannot be planned" in capsys.readouterr().err
