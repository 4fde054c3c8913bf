"""Drafting on the GPU's kernels, mostly with no GPU."""

# ruff: noqa: F401, F811 - fixtures of other files

import json
from collections import Counter
from itertools import product

import pytest
import torch

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.api.engine_args import worker_config
from ferrule.cli.bench.shapes import ALL_SHAPES, write_shape
from ferrule.worker.worker import Worker
from ferrule_cuda.backend import CudaBackend
from tests.speculation import drafters
from tests.speculation.drafters import assert_drafted_as, record_drafts
from tests.speculation.guessing import count_lags, draft_in_full
from tests.speculation.test_drafters import (
    MTP,
    STEM,
    assert_sampled_as_transformers_does,
    check_a_drafters_reply,
    check_a_heads_reply,
    start,
)
from tests.speculation.test_hybrids import ONE_OF_EACH_OP, check_a_short_reply
from tests.speculation.test_rounded_heads import check_a_rounded_heads_renewal
from tests.support.tiny_models import save_tiny
from tests.training.test_on_kernels import interpreted, replayed
from tests.triton.stand_ins import Interpreted, Recorded, installed
from tests.triton.test_compile import assert_compile, recording
from tests.triton.test_launches import Log

pytestmark = pytest.mark.slow

FEW = {"max_model_len": 16, "max_num_batched_tokens": 3, "max_num_seqs": 1}


@pytest.fixture(autouse=True)
def _long_drafts(monkeypatch):
    draft_in_full(monkeypatch)


@pytest.mark.parametrize("name", ONE_OF_EACH_OP)
def test_a_hybrid_takes_back_the_rest_of_a_draft(tmp_path, interpreted, name):
    options = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 16, "max_model_len": 32}
    check_a_short_reply(save_tiny(tmp_path, name), device=interpreted, **options)


@pytest.mark.parametrize("device", ["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_several_layers_are_replayed_side_by_side(tmp_path, request, device):
    folder = save_tiny(tmp_path, "qwen3_5", num_hidden_layers=4, full_attention_interval=4)
    device = device if device == "cuda" else request.getfixturevalue(device)
    options = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 16, "max_model_len": 32}
    check_a_short_reply(folder, device=device, gpu_memory_utilization=0.04, **options)


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_an_mtp_layer(tmp_path, interpreted, monkeypatch, name):
    folder, lags = drafters.save_with_mtp(tmp_path, name), count_lags(monkeypatch)
    check_a_drafters_reply(
        folder, MTP, drafters.MTPReference(folder), monkeypatch, device=interpreted
    )
    assert len(lags) > 1


@pytest.mark.parametrize("device", ["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_overlapped_drafts_whose_context_is_cut_into_parts(tmp_path, request, monkeypatch, device):
    """The reply crosses the end of the first part, at 64 tokens."""
    folder, lags = drafters.save_with_mtp(tmp_path, "qwen3_5"), count_lags(monkeypatch)
    drafts, is_real = record_drafts(monkeypatch, with_logits=False), device == "cuda"
    device = device if is_real else request.getfixturevalue(device)
    params = SamplingParams(max_tokens=24, seed=0, temperature=2, ignore_eos=True)
    with start(
        folder, MTP, device=device, gpu_memory_utilization=0.04, num_gpu_blocks_override=8
    ) as llm:
        (output,) = llm.generate([STEM], params, use_tqdm=False)
        assert llm.llm_engine._core.stats().num_late_compilations == 0
    assert len(lags) > 1
    assert_drafted_as(drafters.MTPReference(folder), drafts)
    assert_sampled_as_transformers_does(folder, output)


def test_the_default_drafts(tmp_path, interpreted, monkeypatch):
    monkeypatch.setattr(Interpreted, "draft_cost", CudaBackend.draft_cost)
    params = SamplingParams(max_tokens=24, ignore_eos=True, allowed_token_ids=[3])
    with start(save_tiny(tmp_path, "llama"), device=interpreted, max_num_batched_tokens=16) as llm:
        llm.generate([[3] * 9], params, use_tqdm=False)
        assert llm.llm_engine._core.stats().num_accepted_tokens > 12


def test_a_repacked_head_is_shared(tmp_path, request, monkeypatch):
    folder, drafts = drafters.save_with_mtp(tmp_path, "qwen3_5"), record_drafts(monkeypatch)
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
    exact = {"backend_options": {"quantize_activations": False}}
    with start(folder, MTP, quantization="q8_0", **exact, **FEW) as llm:
        llm.generate([[5, 9]], params, use_tqdm=False)
    expected = {tuple(draft.context): draft.logits[0] for draft in drafts}
    drafts.clear()
    device = request.getfixturevalue("interpreted")
    with start(folder, MTP, quantization="q8_0", device=device, dtype="float16", **FEW) as llm:
        llm.generate([[5, 9]], params, use_tqdm=False)
    last = drafts[-1]
    torch.testing.assert_close(last.logits[0], expected[tuple(last.context)], atol=0.05, rtol=0)


def test_a_rounded_head_follows_sleep_and_updates(tmp_path, interpreted, monkeypatch):
    check_a_rounded_heads_renewal(tmp_path, monkeypatch, device=interpreted, **FEW)


def test_an_eagle3_head(tmp_path, interpreted, monkeypatch):
    lags = count_lags(monkeypatch)
    check_a_heads_reply(tmp_path, monkeypatch, interpreted)
    assert len(lags) > 1


def test_a_hybrids_side_graphs_are_captured_and_replayed(tmp_path, request, monkeypatch):
    folder, drafts = (
        drafters.save_with_mtp(tmp_path, "qwen3_5"),
        record_drafts(monkeypatch, with_logits=False),
    )
    reference, device = drafters.MTPReference(folder), request.getfixturevalue("replayed")
    params = SamplingParams(max_tokens=10, seed=0, temperature=2, ignore_eos=True)
    with start(folder, MTP, device=device, **FEW) as llm:
        (output,) = llm.generate([[5, 7]], params, use_tqdm=False)
        stats = llm.llm_engine._core.stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.num_late_compilations == 0
    assert_drafted_as(reference, drafts)
    assert_sampled_as_transformers_does(folder, output)


def launches(folder, monkeypatch, shape, config, num_tokens):
    """Those of each graph, in four layers."""
    monkeypatch.setattr(Recorded, "recorder", log := Log(), raising=False)
    options = write_shape(shape, folder) | {"num_gpu_blocks_override": 512, "max_num_seqs": 32}
    options["hf_overrides"] = {"num_hidden_layers": 4, "layer_types": None}
    with installed("Recorded") as device:
        args = EngineArgs(**options, device=device, speculative_config=config)
        runner = Worker(worker_config(args))._runner
    by_graph = {}
    for step, (stages, *_) in runner._dummy_steps(runner.setup.limits.shape(num_tokens)):
        log.launches = by_graph[step.graph] = []
        with log:
            runner._dummy_launch(step, stages, compile=False)
    return by_graph


def test_a_hybrids_draft_takes_few_launches(tmp_path, monkeypatch):
    found = launches(tmp_path, monkeypatch, "qwen3.5-9b", MTP, 32)
    assert " ".join(found["model"]).count("convolve scan_tokens copy_rows normalise_groups") == 3
    assert found["replay"][-5:] == ["resolve", "copy_rows", "convolve", "scan_tokens", "add"]


@pytest.mark.parametrize(
    ("shape", "added"),
    [
        ("qwen3.5-9b", "multiply_vector add_and_normalise multiply_vector rotate_and_store"),
        ("glm-4.7-flash", "multiply_vector multiply_vector store_latent"),
    ],
)
def test_a_step_with_no_draft_only_writes_the_drafters_cache(tmp_path, monkeypatch, shape, added):
    plain, drafting = (launches(tmp_path, monkeypatch, shape, each, 1) for each in (None, MTP))
    more = Counter(drafting["model"]) - Counter(plain["model"])
    assert more.keys() <= {"copy_rows"}  # which keeps the hidden states
    assert " ".join(drafting["drafter_cache"]).endswith(f"{added} add")
    assert "multiply_row" in drafting["draft_head"]


@pytest.mark.parametrize(
    ("shape", "method"),
    [("llama-3.1-8b", "eagle3"), ("qwen3.5-9b", "mtp"), ("glm-4.7-flash", "mtp")],
)
def test_warm_up_meets_every_kernel_and_each_compiles(
    tmp_path, monkeypatch, recording, shape, method
):
    monkeypatch.setattr("ferrule.scheduling.results._num_accepted", lambda *_: 1)  # for replays
    monkeypatch.setattr(Recorded, "overlap", 1)
    recorder, config = recording(90), {"method": method}
    if method == "eagle3":
        (head := tmp_path / "head").mkdir()
        fields = ALL_SHAPES[shape] | {"num_hidden_layers": 1, "draft_vocab_size": 32_000}
        (head / "config.json").write_text(json.dumps(fields))
        config["model"] = head
    options = write_shape(shape, tmp_path) | {"num_gpu_blocks_override": 512, "max_num_seqs": 32}
    options["hf_overrides"] = {"num_hidden_layers": 4, "layer_types": None}
    with installed("Recorded") as device:
        with LLM(**options, device=device, skip_tokenizer_init=True):
            plain = dict(recorder.launches)
        with LLM(
            **options, device=device, skip_tokenizer_init=True, speculative_config=config
        ) as llm:
            for count, penalty in product((1, 3, 7), (1.1, 1)):  # with none, steps overlap
                params = SamplingParams(max_tokens=41, ignore_eos=True, repetition_penalty=penalty)
                llm.generate([[5] * 37] * count, params, use_tqdm=False)
            stats = llm.llm_engine._core.stats()
            head = llm.llm_engine._core.executor._runner.model.side_graphs["draft_head"]
    assert head.nodes[-1].work[0].formats == ("q4_0" if method == "mtp" else "q8_0",)
    assert stats.num_draft_tokens > stats.num_accepted_tokens > 50
    assert stats.num_late_compilations == 0
    recorder.launches = {key: x for key, x in recorder.launches.items() if key not in plain}
    assert_compile(recorder, 90)
