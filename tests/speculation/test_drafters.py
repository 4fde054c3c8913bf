"""MTP layers and EAGLE-3 heads. Equal output cannot show that one is wired rightly, so the guesses
themselves are compared too. At a high temperature the noise has even a random drafter accepted.
"""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.api.engine_args import worker_config
from ferrule.models.config import ModelConfig
from ferrule.worker.memory_plan import memory_plan
from ferrule.worker.resolve import model_choices
from tests.lora.adapters import save_adapter
from tests.speculation import drafters
from tests.speculation.drafters import assert_drafted_as, record_drafts
from tests.speculation.guessing import ON_A_GPU, draft_in_full, overlap_on_the_cpu, what_was_said
from tests.support.tiny_models import save_tiny

slow = pytest.mark.slow

MTP = {"method": "mtp"}
DEPTHS = (2, 3, 4)  # the default for 7 layers
OPTIONS = {"device": "cpu", "dtype": "float32", "max_model_len": 96, "max_num_seqs": 4}
STEM = np.random.default_rng(0).integers(250, size=50).tolist()
# With blocks of 16, the second parts from the first just after a block, and the third within one.
PROMPTS = [STEM, [*STEM[:32], 1, 2], [*STEM[:40], 3], [5]]
PARAMS = [
    SamplingParams(max_tokens=20, seed=seed, logprobs=1, ignore_eos=True, **fields)
    for seed, fields in enumerate(
        [
            {"temperature": 2, "n": 2},
            {"temperature": 1.5},
            {"temperature": 0},
            {"temperature": 2, "prompt_logprobs": 0},
        ]
    )
]
RULES = SamplingParams(
    max_tokens=24, seed=9, temperature=2, presence_penalty=0.5, min_tokens=9, logit_bias={7: 2}
)


@pytest.fixture(autouse=True)
def _long_drafts(monkeypatch):
    draft_in_full(monkeypatch)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return cache(lambda name: drafters.save_with_mtp(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=7)


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    return {"method": "eagle3", "model": drafters.save_eagle3(tmp_path_factory.mktemp("head"))}


@pytest.fixture(params=["mtp", "eagle3"])
def pair(request, with_mtp):
    """A model's folder, its `speculative_config`, and what makes the drafter's reference."""
    if request.param == "mtp":
        return with_mtp("qwen3_5"), MTP, lambda: drafters.MTPReference(with_mtp("qwen3_5"))
    llama, eagle3 = map(request.getfixturevalue, ("llama", "eagle3"))
    return llama, eagle3, lambda: drafters.Eagle3Reference(eagle3["model"], llama, DEPTHS)


def start(folder, config=None, **options):
    return LLM(folder, skip_tokenizer_init=True, speculative_config=config, **OPTIONS | options)


def answers(llm, **more):
    return what_was_said(llm.generate(PROMPTS, PARAMS, use_tqdm=False, **more))


def stats_of(llm):
    stats = llm.llm_engine._core.stats()
    assert 5 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.num_accepted_by_position[1] > 0
    assert stats.num_late_compilations == 0
    return stats


def check(folder, config, reference, monkeypatch, *, with_logits=True, **options):
    """The prompts come in chunks, and partly from the prefix cache."""
    options = {"max_num_batched_tokens": 24} | options
    drafts = record_drafts(monkeypatch, with_logits=with_logits)
    with start(folder, **options) as llm:
        expected = answers(llm)
    with start(folder, config, **options) as llm:
        assert answers(llm) == expected
        stats = stats_of(llm)
    assert stats.num_cached_tokens > 0
    assert len(drafts) == stats.num_drafts or stats.num_preemptions
    assert_drafted_as(reference, drafts)
    return stats


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        "deepseek_v3",
        *(pytest.param(x, marks=slow) for x in ("qwen3_5_moe", "qwen3_next")),
        *(pytest.param(x, marks=slow) for x in ("glm4_moe", "glm4_moe_lite")),
    ],
)
def test_an_mtp_layer_guesses_as_transformers_does(with_mtp, name, monkeypatch):
    check(with_mtp(name), MTP, drafters.MTPReference(with_mtp(name)), monkeypatch)


def test_an_eagle3_head_under_preemption_with_host_memory(llama, eagle3, monkeypatch):
    reference = drafters.Eagle3Reference(eagle3["model"], llama, DEPTHS)
    options = {"num_gpu_blocks_override": 9, "kv_offloading_size": 0.01}
    check(llama, eagle3, reference, monkeypatch, **options)


@pytest.mark.parametrize("model_impl", ["auto", pytest.param("transformers", marks=slow)])
def test_a_head_may_name_its_layers_and_have_an_embedding(llama, tmp_path, monkeypatch, model_impl):
    named = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 6]}}
    head = drafters.save_eagle3(tmp_path / "eagle3", has_embedding=True, **named)
    reference = drafters.Eagle3Reference(head, llama, (0, 1, 6))
    check(llama, {"model": head}, reference, monkeypatch, model_impl=model_impl)


def test_with_penalties_biases_adapters_and_deferred_sampling(pair, tmp_path, monkeypatch):
    overlap_on_the_cpu(monkeypatch)
    (folder, config, _), found = pair, []
    adapter = save_adapter(tmp_path / "adapter", folder, target_modules=["v_proj", "lm_head"])
    options = {"enable_lora": True, "logprobs_mode": "processed_logprobs", "dtype": "bfloat16"}
    for each in (None, config):
        with start(folder, each, **options) as llm:
            ruled = llm.generate(PROMPTS[:2], RULES, lora_request=[adapter, None], use_tqdm=False)
            assert not each or stats_of(llm)
            found.append((what_was_said(ruled), answers(llm, lora_request=adapter)))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param(ON_A_GPU, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_on_other_workers(pair, options, monkeypatch):
    folder, config, reference = pair
    check(folder, config, reference(), monkeypatch, with_logits=False, **options)


def check_a_drafters_reply(folder, config, reference, monkeypatch, **options):
    """For devices that round a step of another size differently."""
    drafts = record_drafts(monkeypatch, with_logits=False)
    params = SamplingParams(max_tokens=16, seed=0, temperature=2, ignore_eos=True)
    sizes = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 8, "max_model_len": 48}
    with start(folder, config, **sizes | options) as llm:
        (output,) = llm.generate([STEM[:20]], params, use_tqdm=False)
        stats = llm.llm_engine._core.stats()
    assert 2 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.num_late_compilations == 0
    assert_drafted_as(reference, drafts)
    assert_sampled_as_transformers_does(folder, output)


@torch.no_grad()
def assert_sampled_as_transformers_does(folder, output):
    """With the seed 0 and a temperature of 2."""
    prompt_ids, token_ids = output.prompt_token_ids, output.outputs[0].token_ids
    logits = drafters.load_target(folder)(torch.tensor([prompt_ids + token_ids])).logits[0]
    reply = drafters.Draft(prompt_ids, 0, 2, [], [])
    rows = enumerate(logits[len(prompt_ids) - 1 : -1])
    assert token_ids == [drafters.sampled(reply, *each) for each in rows]


def check_a_heads_reply(folder, monkeypatch, device):
    target = save_tiny(folder / "model", "llama", num_hidden_layers=3)
    head = drafters.save_eagle3(folder / "eagle3", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    reference = drafters.Eagle3Reference(head, target, (0, 1, 2))
    check_a_drafters_reply(target, {"model": head}, reference, monkeypatch, device=device)


@slow
def test_a_static_backend_compiles_nothing_more(tmp_path, monkeypatch):
    check_a_heads_reply(tmp_path, monkeypatch, "static")


def test_weights_that_go_as_they_are_packed_are_still_shared(with_mtp, monkeypatch):
    monkeypatch.setattr("ferrule_cpu.packer._LARGE_BYTES", 1)
    check_a_drafters_reply(
        folder := with_mtp("deepseek_v3"), MTP, drafters.MTPReference(folder), monkeypatch
    )


@pytest.mark.parametrize(
    "options", [{"deterministic": True}, pytest.param(ON_A_GPU, marks=pytest.mark.gpu)], ids=str
)
def test_a_drafter_outlasts_updates_and_sleep_that_leave_it_out(pair, monkeypatch, options):
    folder, config, _ = pair
    saved = load_file(folder / "model.safetensors")
    weights = {name: x for name, x in saved.items() if not name.startswith("mtp.")}
    drafts = record_drafts(monkeypatch, with_logits=False)

    def guesses():
        drafts.clear()
        llm.llm_engine._core.clear()
        return answers(llm), [draft.guesses for draft in drafts]

    with start(folder, config, **options) as llm:
        expected = guesses()
        llm.update_weights(weights)
        assert guesses() == expected
        projection = "mtp.fc.weight" if config is MTP else "drafter.fc.weight"
        width = drafters.WIDTH
        llm.update_weights({projection: torch.eye(width, (2 if config is MTP else 3) * width)})
        llm.update_weights(weights)
        llm.sleep()
        llm.wake_up()
        said, changed = guesses()
        assert said == expected[0]
        assert changed != expected[1]
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(weights)
        assert guesses() == expected


def test_a_plan_counts_the_drafters_weights_and_cache(pair):
    def plan(speculative_config):
        args = EngineArgs(str(folder), speculative_config=speculative_config, **OPTIONS)
        config = worker_config(args)
        return memory_plan(
            config, ModelConfig.load(config.source, {}, model_choices(config)), 2**30
        )

    folder, config, _ = pair
    if config is MTP:
        own = [x for name, x in load_file(folder / "model.safetensors").items() if "mtp" in name]
    else:
        saved = torch.load(config["model"] / "pytorch_model.bin").values()
        own = [x for x in saved if x.is_floating_point()]
    plain, drafting = plan(None), plan(config)
    added = drafting.weight_bytes - plain.weight_bytes
    assert 1 <= added / sum(x.nbytes for x in own) < 1.05  # and perhaps a table of angles
    assert drafting.state_bytes > plain.state_bytes
    with start(folder, config, num_gpu_blocks_override=8) as llm:
        runner = llm.llm_engine._core.executor._runner
        assert runner.bytes_per_block == drafting.block_bytes > plain.block_bytes


def test_random_weights_need_only_the_configs(pair, tmp_path):
    folder, config, _ = pair
    if "model" in config:
        shutil.copy(config["model"] / "config.json", tmp_path)
        config = config | {"model": tmp_path}
    with start(folder, config, load_format="dummy") as llm:
        answers(llm)
        assert llm.llm_engine._core.stats().num_accepted_tokens > 5


def test_a_model_that_has_no_mtp_layer_says_so_and_runs(llama, caplog):
    with start(llama, MTP) as llm:
        answers(llm)
        assert llm.llm_engine._core.stats().num_drafts == 0
    assert "knows no MTP layer" in caplog.text


def test_a_checkpoint_that_lacks_its_mtp_layer_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"mtp\..* is missing.* use the method 'suffix'"):
        start(save_tiny(tmp_path, "qwen3_5"), MTP)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"target_hidden_size": 64},
            "a target of 64 channels and 259 tokens, and the model has 128",
        ),
        ({"vocab_size": 300}, "300 tokens, and the model has 128 and 259"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}, "the model has 7 layers"),
        ({"draft_vocab_size": 100}, "its d2t does not lead to so many ids below 259"),
        ({"model_type": "deepseek_v3"}, "supports only llama, qwen3"),
        ({"speculators_model_type": "dflash"}, "speculators_model_type='dflash'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(llama, eagle3, tmp_path, fields, words):
    path = shutil.copytree(eagle3["model"], tmp_path / "head") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ValueError, match=words):
        start(llama, eagle3 | {"model": path.parent})


def test_a_head_is_no_draft_model(llama, eagle3):
    with pytest.raises(ValueError, match='add "method": "eagle3"'):
        start(llama, eagle3 | {"method": "draft_model", "num_speculative_tokens": 3})


@slow
@pytest.mark.parametrize("overlaps", [False, True])
def test_an_mtp_layer_goes_on_after_images(tmp_path, monkeypatch, overlaps):
    from tests.vision.test_models import A, B, prompt
    from tests.vision.test_models import start as start_seeing
    from tests.vision.tiny import QWEN_IMAGE, save_native

    if overlaps:
        overlap_on_the_cpu(monkeypatch)
    folder, found = drafters.add_mtp(save_native(tmp_path, "qwen3_5"), is_qwen=True), []
    prompts = [prompt(f"a{QWEN_IMAGE} and {QWEN_IMAGE}", *pair) for pair in ((A, B), (B, A))]
    for config in (None, MTP):
        with start_seeing(folder, speculative_config=config) as llm:
            found.append(what_was_said(llm.generate(prompts, PARAMS[0], use_tqdm=False)))
            assert not config or stats_of(llm)
    assert found[0] == found[1]


@slow
def test_routed_experts_follow_the_blocks_that_a_guess_evicts(with_mtp):
    options = {"enable_return_routed_experts": True, "num_gpu_blocks_override": 7}
    found = []
    for config in (None, MTP):
        with start(with_mtp("qwen3_5_moe"), config, kv_offloading_size=0.01, **options) as llm:
            prompts = PROMPTS, [each[::-1] for each in PROMPTS], PROMPTS
            outputs = [x for each in prompts for x in llm.generate(each, PARAMS, use_tqdm=False)]
            found.append([x.routed_experts.tolist() for each in outputs for x in each.outputs])
            assert not config or stats_of(llm).num_restored_tokens
    assert found[0] == found[1]
