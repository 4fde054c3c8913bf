"""The families with recurrent layers against transformers, past every chunk and snapshot."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ferrule import LLM, SamplingParams
from ferrule.backend import AllGather, Backend, Placement
from ferrule.cli import main
from ferrule.conformance.driver import complete, new_engine
from ferrule.models.config import ModelConfig
from ferrule.models.zoo import find_family
from ferrule.worker.memory_plan import memory_plan
from ferrule.worker.planning import Planner
from ferrule.worker.protocol import SamplerSettings
from ferrule.worker.worker import Worker
from ferrule_cpu.backend import CpuBackend
from tests.lora import adapters as lora
from tests.models.test_families import (
    LENGTHS,
    VOCAB_SIZE,
    assert_right,
    requests,
    run,
)
from tests.models.test_zoo import summary
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.text import sentencepiece_tokenizer
from tests.support.tiny_models import NEMOTRON_3_NANO, TINY, TINY_HYBRIDS, reference_rows, save_tiny

pytestmark = pytest.mark.devices("cpu")

ONE_OF_EACH_OP = ["qwen3_5", "granite4"]


def all_but(*quick):
    """Every hybrid, and all but these only in the slow session."""
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in TINY_HYBRIDS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_tiny(tmp_path_factory.mktemp(name), name))


def fields_of(name):
    model_type, fields = TINY_HYBRIDS[name]
    return {"model_type": model_type, **TINY, "num_key_value_heads": 2, **fields}


def family_of(name, **changes):
    return find_family(ModelConfig("tiny", fields_of(name) | changes))


@pytest.mark.parametrize("name", TINY_HYBRIDS)
def test_every_position(device, saved, name):
    assert_right(saved(name), run(saved(name), device))


@pytest.mark.parametrize("name", all_but("qwen3_5_moe", "granite4", "nemotron_h"))
def test_as_transformers_saves_it_today(tmp_path, name):
    folder = save_tiny(tmp_path, name, respelt=True)
    assert_right(folder, run(folder, "cpu"))


@pytest.mark.parametrize("name", all_but(*ONE_OF_EACH_OP))
def test_chunked_forked_preempted_and_from_snapshots(device, saved, name):
    """On a GPU, under its graphs."""
    prompts = random_prompts(VOCAB_SIZE, *LENGTHS)
    with small_worker(saved(name), device, block_size=16, max_num_batched_tokens=32) as worker:
        engine = new_engine(worker, max_num_tokens=32 if device != "cpu" else 11)
        first = complete(engine, requests(prompts, 20))
        again = complete(engine, requests(prompts))
        assert [each.num_cached_tokens for each in again] == [80, 32, 0]
        second_turn = complete(engine, requests([[*first[0].input_ids, 5, 6, 7]]))
        assert second_turn[0].num_cached_tokens == 112

        engine = new_engine(worker, prefix_caching=False)
        settings = SamplerSettings(temperature=1)
        forks = complete(engine, [replace(requests(prompts, 3)[0], n=3, settings=settings)])
        assert engine.stats().num_computed_tokens == 80 + 3 * (20 + 2)

        engine = new_engine(worker, num_blocks=5)
        crowded = complete(engine, requests(random_prompts(VOCAB_SIZE, 15, 14, 13), 40))
        assert engine.stats().num_preemptions > 0
        assert worker.num_late_compilations() == 0
    assert_right(saved(name), first + again + second_turn + forks + crowded)


@pytest.mark.parametrize("name", all_but("qwen3_5"))
def test_from_snapshots_that_went_to_host_memory(device, saved, name):
    """Asked together, the later prompts' blocks and states load beside the earlier ones' steps."""
    prompts = random_prompts(VOCAB_SIZE, *range(57, 65))
    settings = {"block_size": 16, "num_blocks": 12, "host_cache_bytes": 2**24}
    with small_worker(saved(name), device, max_num_batched_tokens=32, **settings) as worker:
        worker.info = replace(worker.info, num_state_slots=4)
        engine = new_engine(worker)
        complete(engine, requests(prompts, 1))
        again = complete(engine, requests(prompts, 6))
        assert [each.num_cached_tokens for each in again] == [48] * 8
        assert engine.stats().num_restored_snapshots >= 4
        assert engine.stats().num_restored_tokens >= 4 * 48
        assert worker.num_late_compilations() == 0
    assert_right(saved(name), again)


@pytest.mark.parametrize("name", all_but(*ONE_OF_EACH_OP))
def test_the_references_are_transformers_too(saved, name, monkeypatch):
    monkeypatch.setattr(CpuBackend, "lower", Backend.lower)
    with small_worker(saved(name), "cpu", max_num_batched_tokens=16) as worker:
        assert not any(node.kernel for node in worker._runner.model.graph.nodes)
        completions = greedy_completions(worker, random_prompts(VOCAB_SIZE, 27, 2), 4)
    assert_right(saved(name), completions)


@pytest.mark.parametrize("name", all_but(*ONE_OF_EACH_OP))
def test_deterministic_logits_are_the_same_to_the_bit(device, saved, name):
    prompts = random_prompts(VOCAB_SIZE, *LENGTHS)
    settings = {"deterministic": True, "dtype": "bfloat16", "enforce_eager": True}
    with small_worker(saved(name), device, **settings) as worker:
        alone = [complete(new_engine(worker), requests([each]))[0] for each in prompts]
        engine = new_engine(worker, max_num_tokens=7)
        chunked, cached = (complete(engine, requests(prompts)) for _ in range(2))
    assert cached[0].num_cached_tokens
    assert torch.equal(rows_of(alone), rows_of(chunked))
    assert torch.equal(rows_of(alone), rows_of(cached))


@pytest.mark.parametrize("name", all_but("granite4"))
def test_bfloat16_is_as_close_as_in_transformers(device, saved, name):
    assert_as_close_as_transformers(saved(name), run(saved(name), device, dtype="bfloat16"))


def assert_as_close_as_transformers(folder, completions):
    truth = reference_rows(folder, completions)
    theirs = reference_rows(folder, completions, torch.bfloat16)
    assert (rows_of(completions) - truth).abs().median() < 1.5 * (theirs - truth).abs().median()


@pytest.mark.parametrize("name", all_but("qwen3_5"))
def test_at_the_published_sizes_of_heads(device, tmp_path, name):
    """Those of the recurrent layers fill the kernels' tiles."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "ssm_state_size": 128}
    sizes |= {"mamba_d_state": 128, "mamba_n_heads": 4, "mamba_head_dim": 64}
    sizes |= {"head_dim": 256} if "qwen" in name else {}
    folder = save_tiny(tmp_path, name, **sizes)
    assert_as_close_as_transformers(folder, run(folder, device, dtype="bfloat16"))


VARIANTS = {
    "qwen3_next": {"norm_topk_prob": False, "attention_bias": True, "decoder_sparse_step": 3},
    "qwen3_5": {
        "linear_conv_kernel_dim": 2,
        "partial_rotary_factor": 0.5,
        "linear_num_key_heads": 4,
    },
    "lfm2": {"block_auto_adjust_ff_dim": False, "tie_embedding": False, "conv_L_cache": 5},
    "lfm2_moe": {"use_expert_bias": False, "norm_topk_prob": False},
    "granite4": {
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
        "mamba_conv_bias": False,
    },
    "nemotron_h": {
        "moe_latent_size": 64,
        "mlp_bias": True,
        "use_bias": True,
        "n_routed_experts": 8,
        "n_group": 2,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(tmp_path, name):
    folder = save_tiny(tmp_path, name, **VARIANTS[name])
    assert_right(folder, run(folder, "cpu"))


@pytest.mark.parametrize(
    ("name", "whole"),
    [("qwen3_5", "Qwen3_5"), pytest.param("qwen3_5_moe", "Qwen3_5Moe", marks=pytest.mark.slow)],
)
def test_qwen3_5_runs_without_its_tower(saved, tmp_path, name, whole):
    text = transformers.AutoModelForCausalLM.from_pretrained(saved(name))
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = getattr(transformers, f"{whole}Config")(
        text_config=text.config.to_dict(), vision_config=tower | {"out_hidden_size": 128}
    )
    model = getattr(transformers, f"{whole}ForConditionalGeneration")(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(tmp_path)
    assert any("visual" in tensor for tensor in load_file(tmp_path / "model.safetensors"))
    assert_right(saved(name), run(tmp_path, "cpu", language_model_only=True))


@pytest.mark.parametrize("name", TINY_HYBRIDS)
def test_a_field_that_is_left_out_has_transformers_default(name):
    model_type, own = TINY_HYBRIDS[name]
    needed = ("layer_types", "hybrid_override_pattern", "num_hidden_layers", "full_attention_in")
    needed += ("num_experts", "moe_", "shared_expert")
    sizes = TINY | {"hidden_size": 256, "num_attention_heads": 32}
    sizes |= {key: value for key, value in own.items() if key.startswith(needed)}
    spelt_out = json.loads(transformers.AutoConfig.for_model(model_type, **sizes).to_json_string())
    ours, theirs = (
        summary(find_family(ModelConfig("tiny", {"model_type": model_type, **fields})))
        for fields in (sizes, spelt_out)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("qwen3_5", {"layer_types": ["conv"] * 3}, "need 3 of full_attention, linear_attention"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "4 heads cannot share 3 keys"),
        ("lfm2", {"conv_L_cache": 1}, "at least 2 tokens, not 1"),
        ("granite4", {"time_step_limit": [0.0, 100.0]}, r"time_step_limit=\[0.0, 100.0\]"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act='silu'"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "'X'"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(name, fields, message):
    with pytest.raises(ValueError, match=message):
        _ = family_of(name, **fields).outline


@pytest.mark.parametrize("infinity", [{"__float__": "Infinity"}, 1e308, 1.7976931348623157e308])
def test_no_limit_on_the_step_is_known_in_each_spelling(infinity):
    assert family_of("nemotron_h", time_step_limit=[0.0, infinity]).outline.states


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "static"}, "static backend does not support recurrent layers"),
        ({"kv_offloading_size": 1e-5}, "one block with its snapshot takes .* raise it"),
        ({"hf_overrides": {"full_attention_interval": 9}}, "has no attention layer"),
        ({"kv_cache_memory_bytes": 50_000}, "needs at least .* raise kv_cache_memory_bytes"),
    ],
)
def test_what_cannot_be_right_with_a_state_is_refused(saved, arguments, message):
    usual = {"device": "cpu", "skip_tokenizer_init": True, "max_num_batched_tokens": 32}
    with pytest.raises(ValueError, match=message):
        LLM(str(saved("qwen3_5")), **usual | arguments)


def test_states_come_out_of_the_caches_memory(saved):
    with small_worker(saved("qwen3_5"), "cpu", num_blocks=None, kv_cache_bytes=200_000) as worker:
        assert 150_000 < sum(tensor.nbytes for tensor in worker._runner._caches) <= 200_000
        assert worker.info.num_state_slots == 6  # of 16,128 bytes, in half of it
        (request,) = requests(random_prompts(VOCAB_SIZE, 50), 2)
        engine = new_engine(worker)
        samples = complete(engine, [replace(request, n=40)])
        assert engine.stats().num_computed_tokens == 32 + 40 * (18 + 1)
    assert all(np.array_equal(each.rows, samples[0].rows) for each in samples)


TEMPLATES = {
    "ends with EOS": "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>",
    "only begins": "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% endfor %}<s>",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_new_conversation_and_a_next_turn_hit_by_default(tmp_path, template):
    folder = save_tiny(tmp_path, "qwen3_5", vocab_size=320)
    sentencepiece_tokenizer().wrapped.save_pretrained(folder)
    system = {"role": "system", "content": "abcde" * 15}
    first, second = ([system, {"role": "user", "content": x * 50}] for x in "ab")
    reply = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "c" * 9}]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)

    def answers(**arguments):
        sizes = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 64}
        with LLM(str(folder), device="cpu", dtype="float32", **sizes, **arguments) as llm:
            return [
                llm.chat(messages, params, chat_template=TEMPLATES[template], use_tqdm=False)[0]
                for messages in (first, second, first + reply)
            ]

    cached, plain = answers(), answers(enable_prefix_caching=False)
    assert [output.num_cached_tokens for output in cached] == [0, 80, 128]
    assert [output.outputs[0] for output in cached] == [output.outputs[0] for output in plain]


@pytest.mark.parametrize("name", all_but("qwen3_next"))
def test_lora_on_the_dense_layers_is_pefts(saved, tmp_path, name):
    mixers = r".*\.(in_proj\w*|[qkvo]_proj|w2|linear_attn\.out_proj)"
    adapter = lora.save_adapter(tmp_path, saved(name), target_modules=r"(?!.*experts)" + mixers)
    with lora.small_llm(saved(name)) as llm:
        lora.assert_match_peft(saved(name), lora.generate(llm, [None, adapter], prompt_logprobs=-1))


def test_the_memory_plan_counts_the_states(saved):
    config = job(saved("qwen3_5"), num_blocks=None, kv_cache_bytes=200_000)
    plan = memory_plan(config, ModelConfig.load(config.source, {}), 2**30)
    with closing(Worker(config)) as worker:
        info, held = worker.info, sum(tensor.nbytes for tensor in worker._runner._caches)
    assert (plan.num_blocks, plan.num_state_slots) == (info.num_blocks, info.num_state_slots)
    assert plan.cache_bytes + plan.recurrent_bytes == held


def test_nemotron_3_nano_holds_each_weight_once():
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**NEMOTRON_3_NANO)
        )
    config = job("nano", dtype="bfloat16", num_blocks=None)
    plan = memory_plan(config, ModelConfig("nano", NEMOTRON_3_NANO), 80 * 2**30)
    assert plan.weight_bytes == pytest.approx(2 * theirs.num_parameters(), rel=1e-3)


@pytest.mark.parametrize("name", all_but("nemotron_h"))
@pytest.mark.parametrize("command", ["plan", "explain"])
def test_a_config_alone_can_be_planned_and_explained(tmp_path, capsys, command, name):
    (tmp_path / "config.json").write_text(json.dumps(fields_of(name)))
    assert main([command, str(tmp_path), "--device=cpu", "--device-memory=8GiB"]) == 0
    assert "states" in capsys.readouterr().out.lower()


@pytest.mark.parametrize(
    ("name", "num_ranks", "shapes", "num_gathers"),
    [
        ("qwen3_5", 2, [(3, 2 * 16 + 2 * 24), (2, 16, 24)], 0),
        ("qwen3_5", 4, [(3, 2 * 16 + 24), (1, 16, 24)], 0),
        ("nemotron_h", 2, [(3, 2 * 32 + 2 * 16), (2, 16, 32)], 0),
        ("nemotron_h", 4, [(3, 32 + 2 * 16), (1, 16, 32)], 2),
        ("granite4", 2, [(3, 4 * 32 + 2 * 16), (4, 16, 32)], 2),
    ],
)
def test_each_rank_keeps_the_states_of_its_own_heads(name, num_ranks, shapes, num_gathers):
    """So a layer needs one sum, and no gather, unless its norm spans the heads of several ranks."""
    placement = Placement(tensor_rank=1, tensor_size=num_ranks)
    config = job("tiny", options={"placement": placement})
    with closing(Planner(config, family_of(name), 2**30)) as planner:
        model = planner.load()
    assert model.state_shapes == shapes * 2
    assert sum(node.is_a(AllGather) for node in model.graph.nodes) == 2 * num_gathers


@pytest.mark.slow
@pytest.mark.parametrize(("tensor_size", "num_stages"), [(2, 1), (3, 1), (4, 1), (1, 3), (2, 2)])
def test_ranks_answer_as_one_does(saved, tmp_path, tensor_size, num_stages):
    """With three stages, some have no attention and some no state."""
    jobs = {name: job(saved(name)) for name in TINY_HYBRIDS}
    groups = {"n_groups": 4, "mamba_num_heads": 8, "use_bias": True}
    jobs["several groups"] = job(save_tiny(tmp_path, "nemotron_h", **groups))
    jobs["sized by memory"] = job(saved("qwen3_5"), num_blocks=None, kv_cache_bytes=2**20)
    outcomes = run_split(jobs, tensor_size=tensor_size, num_stages=num_stages)
    for name, config in jobs.items():
        assert_same(outcomes[name], run_alone(config))
