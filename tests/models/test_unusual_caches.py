"""What is particular to DeepSeek-V3 and Gemma 4: latent, shared and overlaid caches.

`test_families.py` has all else of them.
"""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
import torch

from ferrule.backend import AllGather, AllReduce, Backend, Placement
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
    FULL,
    LENGTHS,
    SLIDING,
    VOCAB_SIZE,
    assert_right,
    requests,
    rewrite_tensors,
    run,
)
from tests.models.test_mixtures import with_glms_drafter
from tests.models.test_zoo import tiny_fields
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker
from tests.support.ranks import job
from tests.support.tiny_models import save_tiny

pytestmark = pytest.mark.devices("cpu")
slow = pytest.mark.slow

NAMES = ["deepseek_v3", "gemma4", "gemma4_moe"]
# Those with their heads' published sizes fill the kernels' tiles.
VARIANTS = {
    "published latent": (
        "glm4_moe_lite",
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256},
    ),
    "published heads": ("gemma4_moe", {"head_dim": 256, "global_head_dim": 512}),
    "whole queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "experts first": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    "other angles": (
        "gemma4",
        {
            "attention_bias": True,
            "rope_parameters": {
                SLIDING: {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
                FULL: {
                    "rope_type": "proportional",
                    "rope_theta": 300.0,
                    "partial_rotary_factor": 0.5,
                    "factor": 3.0,
                },
            },
        },
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_tiny(tmp_path_factory.mktemp(name), name))


def family_of(name, **changes):
    return find_family(ModelConfig("tiny", tiny_fields(name) | changes))


@pytest.mark.parametrize(
    "variant", [pytest.param(x, marks=[] if "published" in x else slow) for x in VARIANTS]
)
def test_variant(device, tmp_path, variant):
    name, fields = VARIANTS[variant]
    folder = save_tiny(tmp_path, name, **fields)
    assert_right(folder, run(folder, device))


@pytest.mark.parametrize("name", NAMES)
def test_forked_and_back_from_host_memory(device, saved, name):
    """On a GPU, under its graphs."""
    prompts = random_prompts(VOCAB_SIZE, *range(57, 63))
    settings = {"block_size": 16, "num_blocks": 12, "host_cache_bytes": 2**24}
    with small_worker(saved(name), device, max_num_batched_tokens=32, **settings) as worker:
        assert all(node.kernel for node in worker._runner.model.graph.nodes)
        engine = new_engine(worker)
        complete(engine, requests(prompts, 1))
        sampled = {"n": 2, "settings": SamplerSettings(temperature=1)}
        again = complete(engine, [replace(each, **sampled) for each in requests(prompts, 3)])
        assert min(each.num_cached_tokens for each in again) == 48
        assert engine.stats().num_restored_tokens >= 2 * 48
        assert worker.num_late_compilations() == 0
    assert_right(saved(name), again)


@pytest.mark.parametrize("variant", ["published latent", "published heads"])
def test_deterministic_logits_are_the_same_to_the_bit(device, tmp_path, variant):
    name, fields = VARIANTS[variant]
    (tmp_path / "config.json").write_text(json.dumps(tiny_fields(name) | fields))
    prompts = random_prompts(VOCAB_SIZE, *LENGTHS)
    settings = {"deterministic": True, "dtype": "bfloat16", "enforce_eager": True}
    with small_worker(tmp_path, device, load_format="dummy", **settings) as worker:
        alone = [complete(new_engine(worker), requests([each]))[0] for each in prompts]
        engine = new_engine(worker, max_num_tokens=7)
        chunked, cached = (complete(engine, requests(prompts)) for _ in range(2))
    assert cached[0].num_cached_tokens
    assert rows_of(alone).isfinite().all()
    assert torch.equal(rows_of(alone), rows_of(chunked))
    assert torch.equal(rows_of(alone), rows_of(cached))


@slow
@pytest.mark.parametrize("name", NAMES)
def test_the_references_are_transformers_too(saved, name, monkeypatch):
    monkeypatch.setattr(CpuBackend, "lower", Backend.lower)
    with small_worker(saved(name), "cpu", max_num_batched_tokens=16) as worker:
        assert not any(node.kernel for node in worker._runner.model.graph.nodes)
        completions = greedy_completions(worker, random_prompts(VOCAB_SIZE, 27, 2), 4)
    assert_right(saved(name), completions)


@pytest.mark.parametrize(
    ("name", "token_width"),
    [
        ("deepseek_v3", 2 * (64 + 16)),  # two layers' latents and rotary keys
        ("gemma4", 2 * 256),  # a page for each of two groups; the other two layers add nothing
        ("gemma4_moe", 2 * 256),  # one layer that slides, and two of half its size
    ],
)
def test_the_cache_holds_no_more_than_the_plan_says(saved, name, token_width):
    config = job(saved(name), num_blocks=None, kv_cache_bytes=400_000)
    plan = memory_plan(config, ModelConfig.load(config.source, {}), 2**30)
    with closing(Worker(config)) as worker:
        storages = {
            x.untyped_storage().data_ptr(): x.untyped_storage() for x in worker._runner._caches
        }
        assert plan.block_bytes == worker.info.block_size * token_width * 4
        assert plan.num_blocks == worker.info.num_blocks
        held = sum(storage.nbytes() for storage in storages.values())
    assert plan.cache_bytes - plan.block_bytes < held <= plan.cache_bytes <= 400_000


@pytest.mark.parametrize(
    ("name", "words"),
    [("deepseek_v3", "4 heads on a latent of 64+16"), ("gemma4", "4 heads of 64, 2 KV")],
)
def test_a_config_alone_can_be_explained(tmp_path, capsys, name, words):
    (tmp_path / "config.json").write_text(json.dumps(tiny_fields(name)))
    assert main(["explain", str(tmp_path), "--device=cpu", "--device-memory=8GiB"]) == 0
    assert words in capsys.readouterr().out


def test_latent_attention_needs_one_sum_across_ranks_and_no_gather():
    config = job("tiny", options={"placement": Placement(tensor_rank=1, tensor_size=2)})
    with closing(Planner(config, family_of("deepseek_v3"), 2**30)) as planner:
        first_layer = [node for node in planner.load().graph.nodes if node.layer == 0]
    kinds = [type(node.op) for node in first_layer]
    assert (kinds.count(AllReduce), kinds.count(AllGather)) == (2, 0)


@slow
def test_glm_leaves_its_drafter_unread(saved, tmp_path):
    rewrite_tensors(save_tiny(tmp_path, "glm4_moe_lite"), with_glms_drafter)
    assert_right(saved("glm4_moe_lite"), run(tmp_path, "cpu"))


def test_gemma4_as_it_is_published_runs_without_its_towers(saved, tmp_path):
    """Its checkpoints also hold keys for the layers that share another's."""
    save_tiny(tmp_path, "gemma4")
    fields = tiny_fields("gemma4") | {"use_bidirectional_attention": "vision"}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma4", "text_config": fields, "vision_config": {}})
    )

    def wrapped(tensors):
        others = ["vision_tower.std_bias", "embed_audio.embedding_projection.weight"]
        others.append("language_model.layers.3.self_attn.k_proj.weight")
        unused = {f"model.{name}": tensors["model.norm.weight"] for name in others}
        return unused | {
            k.replace("model.", "model.language_model.", 1): x for k, x in tensors.items()
        }

    rewrite_tensors(tmp_path, wrapped)
    assert_right(saved("gemma4"), run(tmp_path, "cpu", language_model_only=True))


@slow
def test_an_adapter_of_the_latents_matrix_is_refused(saved, tmp_path):
    adapter = lora.save_adapter(tmp_path, saved("deepseek_v3"), target_modules=["kv_b_proj"])
    with lora.small_llm(saved("deepseek_v3")) as llm, pytest.raises(ValueError, match="absorbs"):
        lora.generate(llm, [adapter])


def test_a_backend_with_no_latent_cache_refuses_by_name(saved, monkeypatch):
    monkeypatch.setattr(CpuBackend, "features", Backend.features)
    with pytest.raises(ValueError, match=r"latent_attention; .* model_impl='transformers'"):
        small_worker(saved("deepseek_v3"), "cpu")


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method='greedy'"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "need 2 of dense or sparse"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers=3, which leaves"),
        ("gemma4", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input=9"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "only num_key_value_heads"),
        ("gemma4", {"per_layer_config": {"3": {"head_dim": 16}}}, "layers of one type differ"),
        ("gemma4", {"rope_parameters": {"rope_theta": 9.0}}, "for each type of layer"),
        ("gemma4_moe", {"num_global_key_value_heads": 3}, "no multiple of 3 KV heads"),
        ("gemma4_moe", {"top_k_experts": 5}, "4 experts cannot be routed"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(name, fields, message):
    with pytest.raises(ValueError, match=message):
        _ = family_of(name, **fields).outline
