"""Decoders outside the zoo, against transformers' own uncached, unbatched pass."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import LLM, SamplingParams
from ferrule.cli import main
from ferrule.models.config import ModelChoices, ModelConfig
from ferrule.models.zoo import FAMILIES, find_family
from ferrule.weights.source import ModelSource
from tests.lora import adapters as lora
from tests.support.logprobs import (
    greedy_completions,
    random_prompts,
    rows_of,
    small_worker,
    transformers_rows,
)
from tests.support.ranks import job, run_alone, run_split
from tests.support.tiny_models import TINY, save_random_model, save_tiny

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
GLM = {key: value for key, value in LATENT.items() if not key.endswith(("_rank", "_head_dim"))}
GLM |= {"head_dim": 32, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5}
OUTSIDE = {
    "granite": {"attention_multiplier": 0.3, "logits_scaling": 2.0, "tie_word_embeddings": True},
    "starcoder2": {"sliding_window": 20},
    "olmo3": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "stablelm": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "gpt_bigcode": {"num_key_value_heads": 1},
    # Interleaved rotary, after norms with a gain for each head.
    "cohere": {"use_qk_norm": True},
    # Fused and interleaved q, k and v; partial rotary after norms; a squared ReLU.
    "persimmon": {},
    "hunyuan_v1_dense": {"head_dim": 32},  # norms after the rotary
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "apertus": {},
    "minimax_m3_vl_text": {
        "head_dim": 32,
        "rotary_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
}
# The modules that stay `Opaque`.
OPAQUE = {
    "cohere": {"CohereLayerNorm"},
    "apertus": {"XIELUActivation"},
    "minimax_m3_vl_text": {"MiniMaxM3VLForCausalLM"},
}
WHOLE = "minimax_m3_vl_text"
INSIDE = {
    "gemma2": {"sliding_window": 20, "head_dim": 32, "attn_logit_softcapping": 2.0},
    "gpt2": {},
    "glm4_moe": GLM,
    "deepseek_v3": LATENT,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("hf")

    def save(model_type):
        folder, fields = root / model_type, (OUTSIDE | INSIDE)[model_type]
        return (
            folder if folder.exists() else save_random_model(folder, model_type, **TOKENS, **fields)
        )

    return save


def answers(folder, device="cpu", opaque=frozenset(), **settings):
    """The prompts are chunked, share steps, and pass the windows."""
    with small_worker(folder, device, max_num_batched_tokens=32, **settings) as worker:
        completions = greedy_completions(worker, random_prompts(259, 50, 7, 33), 4)
        assert worker.num_late_compilations() == 0
        assert {w.spec.name for w in work_of(worker) if w.kind == "Opaque"} == opaque
        return completions


def plain_rows(folder, completions, dtype=torch.float32):
    return transformers_rows(folder, completions, dtype, attn_implementation="eager")


def family_of(model_type, model_impl="auto", **fields):
    fields = {"model_type": model_type, **TINY, **TOKENS, **fields}
    return find_family(ModelConfig("mine", fields, ModelChoices(model_impl=model_impl)))


def work_of(worker):
    return [work for node in worker._runner.model.graph.nodes for work in node.work]


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("model_type", [*OUTSIDE, *INSIDE])
def test_logprobs_are_those_of_transformers(saved, model_type, device):
    assert (model_type in FAMILIES) == (model_type in INSIDE)
    model_impl = "transformers" if model_type in INSIDE else "auto"
    opaque = OPAQUE.get(model_type, set())
    completions = answers(saved(model_type), device, opaque, model_impl=model_impl)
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


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "mixtral", "gpt2"])
def test_a_family_of_the_zoo_gets_the_zoos_kernels(tmp_path, name):
    save_tiny(tmp_path, name)

    def kernels(model_impl):
        with small_worker(tmp_path, "cpu", model_impl=model_impl) as worker:
            nodes = worker._runner.model.graph.nodes
            return sorted((x.kernel, [(w.kind, w.weight_bytes) for w in x.work]) for x in nodes)

    assert kernels("transformers") == kernels("ferrule")


def test_in_code_that_runs_whole_the_backend_computes_the_matmuls_and_only_wanted_logits(saved):
    with small_worker(saved(WHOLE), "cpu") as worker:
        (node,) = worker._runner.model.graph.nodes
        model, sizes = node.op.module.model, []
        assert "Linear" not in {type(module).__name__ for module in model.modules()}
        model.lm_head.linear.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
        worker._runner.dummy_run(worker.info.limits.shape(100, 3))
        assert sizes == [3]


def test_the_text_model_of_an_image_text_wrapper(tmp_path):
    from tests.hf.every_type import save

    model = save("mistral3", tmp_path)
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    completions = answers(tmp_path, model_impl="transformers")
    texts = (torch.tensor([each.input_ids]) for each in completions)
    expected = torch.cat([model(input_ids=x).logits[0].detach() for x in texts]).double()
    torch.testing.assert_close(rows_of(completions), expected.log_softmax(-1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["granite", "persimmon"])
def test_an_adapter_gives_what_peft_does(saved, tmp_path, model_type):
    adapter = lora.save_adapter(tmp_path, saved(model_type))
    with lora.small_llm(saved(model_type)) as llm:
        (output,) = lora.generate(llm, [adapter])
    token_ids = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    expected = lora.peft_rows(saved(model_type), adapter, token_ids)[-6:-1]
    np.testing.assert_allclose(lora.rows_of(output), expected, atol=2e-4)


def test_an_fp8_checkpoint_loads_as_in_the_zoo(tmp_path):
    from tests.weights.test_fp8 import QWEN2, Portable, save

    save(QWEN2, tmp_path, "channel")

    def rows(model_impl):
        with (
            mock.patch("ferrule.worker.worker.create_backend", lambda *x: ("", Portable(x[1]))),
            small_worker(tmp_path, "", model_impl=model_impl) as worker,
        ):
            assert ("fp8",) in [work.formats for work in work_of(worker)]
            return rows_of(greedy_completions(worker, random_prompts(200, 20), 1))

    torch.testing.assert_close(rows("transformers"), rows("ferrule"), atol=1e-5, rtol=0)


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
@pytest.mark.parametrize("sizes", [{"tensor_size": 3}, {"tensor_size": 2, "num_stages": 2}])
def test_ranks_give_the_same_answers(saved, sizes):
    jobs = {name: job(saved(name)) for name in OUTSIDE if name != WHOLE or len(sizes) == 1}
    for name, (split, *_) in run_split(jobs, **sizes).items():
        whole = run_alone(jobs[name])
        np.testing.assert_allclose(split.logprobs, whole.logprobs, atol=5e-5, err_msg=name)


@pytest.mark.slow
def test_code_that_runs_whole_is_not_cut_into_stages(saved):
    with pytest.raises(ValueError, match="set pipeline_parallel_size to 1"):
        scores(saved(WHOLE), pipeline_parallel_size=2)


def test_scale_window_and_cap_are_each_layers_own():
    config = {"model_type": "vaultgemma", **TINY, "num_key_value_heads": 2, "head_dim": 16}
    given = {"sliding_window": 4096, "max_position_embeddings": 8192, "query_pre_attn_scalar": 25}
    family = find_family(ModelConfig("mine", config | given | {"attn_logit_softcapping": 30.0}))
    found = [(a.scale, a.cache.window, a.cache.soft_cap) for a, _, _ in family.outline.attention]
    assert found == [(0.2, 4096, 30.0), (0.2, None, 30.0)]
    assert (family.max_positions, family.can_be_captured) == (8192, True)


def test_a_model_that_waits_for_values_is_not_captured():
    assert family_of("deepseek_v3", "transformers", **LATENT).can_be_captured
    assert not family_of(WHOLE, num_key_value_heads=2, **OUTSIDE[WHOLE]).can_be_captured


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
        (
            "llama4_text",
            {"floor_scale": 64, "no_rope_layers": [1, 0], "num_key_value_heads": 2},
            "counts the tokens",
        ),
        ("granite", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("blip", {}, "text alone"),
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
    fields = {"model_type": model_type, **TINY, **TOKENS, **fields}
    with pytest.raises(ValueError, match=f"cannot run 'mine' .*'{model_type}'.*{cause}"):
        find_family(ModelConfig("mine", fields, ModelChoices(model_impl="transformers")))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "to no purpose, extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"has shape \[3\]"),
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


def test_deterministic_needs_a_kernel_for_every_op(saved):
    assert rows_of(answers(saved("granite"), deterministic=True)).isfinite().all()
    for model_type in ("apertus", WHOLE):
        with pytest.raises(ValueError, match="deterministic=False"):
            small_worker(saved(model_type), "cpu", deterministic=True)


def test_code_that_runs_whole_takes_no_adapter(saved):
    with pytest.raises(
        ValueError, match=r"runs whole, because .* reads a value.*no slots for LoRA"
    ):
        lora.small_llm(saved(WHOLE))


def test_random_weights_need_only_a_config(saved, tmp_path):
    (tmp_path / "config.json").write_text((saved("granite") / "config.json").read_text())
    first, again = (rows_of(answers(tmp_path, load_format="dummy")) for _ in range(2))
    assert first.isfinite().all()
    assert first.std(0).min() > 0
    assert torch.equal(first, again)


def test_plan_counts_the_weights_from_the_config(saved):
    from ferrule.api.engine_args import EngineArgs, worker_config
    from ferrule.worker.memory_plan import memory_plan

    folder = saved("granite")
    config = worker_config(EngineArgs(folder, device="cpu", dtype="float32"))
    planned = memory_plan(config, ModelConfig.load(ModelSource(str(folder)), {}), 2**32)
    stored = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    rotary = 256 * 32 * 4
    assert planned.weight_bytes == stored + rotary


def test_plan_refuses_a_model_that_needs_values(tmp_path, capsys):
    config = {"model_type": WHOLE, **TINY, **TOKENS, "num_key_value_heads": 2, **OUTSIDE[WHOLE]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--device", "cpu", "--device-memory", "8GiB"]) == 1
    assert "cannot be planned" in capsys.readouterr().err
