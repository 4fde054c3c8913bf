"""Drafts for samples in which each token changes what may follow."""

import itertools
import json
from collections import Counter

import pytest

from ferrule import LLM, SamplingParams
from ferrule.backend import Graphs
from ferrule.scheduling.grammar.matchers import Matchers
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.text.replies.grammar import CallGrammar
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.replies.thinking import Thinking
from ferrule.text.schemas.masks import for_mask
from tests.lora.adapters import save_adapter
from tests.speculation.guessing import (
    ON_A_GPU,
    Oracle,
    knowing,
    make_drafts_free,
    silent,
    what_was_said,
)
from tests.structured.schemas import record
from tests.support.text import sentencepiece_tokenizer
from tests.support.tiny_models import save_tiny

EOS, VOCAB_SIZE = 2, 320
PROMPT = "Hi a f Hi (a) Hi a f (f) <think>"
DIGITS = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 6, "maxItems": 6}
SCHEMA = record(a=DIGITS)
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.4}
FEW = {"allowed_token_ids": list(range(260, 266)), "ignore_eos": True}  # the letters a to f
CASES = {
    "schema": {"structured_outputs": {"json": SCHEMA}, "thinking_token_budget": 2},
    "regex": {"structured_outputs": {"regex": "([ab]c){18}"}, "thinking_token_budget": 0},
    "strict tool": {"thinking_token_budget": 0},
    "penalties": PENALTIES | {"temperature": 0},
    "penalties and a bias": PENALTIES | FEW | {"logit_bias": {260: 3}},
    "bad words": FEW | {"bad_words": ["ab", "ba", "cc", "def", "fed"]},
    "thinking budget": {"thinking_token_budget": 7, "ignore_eos": True},
    "min_tokens": {"min_tokens": 30, "logit_bias": {EOS: 20}},
    "all together": PENALTIES
    | {"structured_outputs": {"regex": "[a-f]{30,}"}, "bad_words": ["ab", "cc"], "n": 2}
    | {"thinking_token_budget": 5, "min_tokens": 50, "logit_bias": {EOS: 20}, "top_k": 5},
}


def strict_tool():
    """The grammar that the server makes of one."""
    hermes = ModelFormat.of(sentencepiece_tokenizer(), None, "hermes")
    lark, tools = hermes.lark(frozenset([EOS])), {"add": for_mask(SCHEMA).schema}
    return CallGrammar(hermes.format, Thinking.OVER, tools, lark, is_parallel=False).forced()


def params(name):
    fields = {"structured_outputs": {"grammar": strict_tool()}} if name == "strict tool" else {}
    return SamplingParams(max_tokens=90, seed=3, logprobs=2, **CASES[name] | fields)


@pytest.fixture(autouse=True)
def _free_drafts(monkeypatch):
    make_drafts_free(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("constrained")
    save_tiny(folder, "llama", vocab_size=VOCAB_SIZE, eos_token_id=EOS)
    sentencepiece_tokenizer().wrapped.save_pretrained(folder)
    return folder


def load(folder, **options):
    usual = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "max_model_len": 128}
    return LLM(folder, reasoning_parser="qwen3", **usual | options)


def check_drafts_change_nothing(llm, listed, **more):
    """Returns the counts of the run with drafts, and what was generated."""
    engine, prompts = llm.llm_engine._core, [PROMPT] * len(listed)
    engine._matchers._waits = True  # or the counts would depend on which grammar compiled first
    engine.speculate(Speculation(silent(), 4))
    engine._arrivals, before = itertools.count(), engine.stats()
    expected = llm.generate(prompts, listed, use_tqdm=False, **more)
    assert engine.stats().num_drafts == before.num_drafts

    engine.speculate(Speculation(knowing(expected, VOCAB_SIZE), 4))
    before = engine.stats()
    found = llm.generate(prompts, listed, use_tqdm=False, **more)
    assert what_was_said(found) == what_was_said(expected)
    stats, samples = engine.stats(), [each for output in found for each in output.outputs]
    assert "error" not in {sample.finish_reason for sample in samples}
    num_tokens = sum(len(sample.token_ids) for sample in samples)
    num_drafted = stats.num_draft_tokens - before.num_draft_tokens
    assert num_drafted > stats.num_accepted_tokens > num_tokens / 3 > 8
    return stats, samples


@pytest.fixture(scope="module")
def llm(folder):
    with load(folder) as llm:
        yield llm


@pytest.mark.parametrize("name", CASES)
def test_each_rule_holds_inside_a_draft(llm, name):
    _, (sample, *_) = check_drafts_change_nothing(llm, [params(name)])
    if name == "schema":
        assert len(json.loads(sample.text.partition("</think>")[2])["a"]) == 6
    if name == "strict tool":
        assert "".join(sample.text.split()).startswith('</think><tool_call>{"name":"add"')


def test_with_adapters_a_prefix_cache_and_preemption(folder, tmp_path):
    adapters = [None, save_adapter(tmp_path / "adapter", folder), None] * 3
    with load(folder, enable_lora=True, num_gpu_blocks_override=24) as llm:
        stats, _ = check_drafts_change_nothing(llm, list(map(params, CASES)), lora_request=adapters)
    assert stats.num_preemptions > 0
    assert stats.num_cached_tokens > 0


def test_masks_may_come_after_the_model_has_run(folder, monkeypatch):
    monkeypatch.setattr("ferrule_cpu.backend.CpuBackend.overlap", 1)
    monkeypatch.setattr(Graphs, "retains_logits", True)
    with load(folder, logprobs_mode="processed_logprobs") as llm:
        assert llm.llm_engine._core.info.defers_sampling
        check_drafts_change_nothing(llm, list(map(params, CASES)))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(ON_A_GPU, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_on_other_workers(folder, options):
    with load(folder, **options) as llm:
        check_drafts_change_nothing(llm, list(map(params, CASES)))


def test_a_grammar_that_fails_inside_a_draft_ends_the_sample_where_it_would_have(llm, monkeypatch):
    masks, masks_ahead, counts = Matchers.masks, Matchers.masks_ahead, Counter()

    def failing(mask, num_tokens):
        return mask if num_tokens < limit else "too many states"

    def own(self, samples):
        ((key, _, news),) = samples
        counts[key] += len(news)
        return [failing(*masks(self, samples), counts[key])]

    def ahead(self, samples):
        (found,), first = masks_ahead(self, samples), counts[samples[0][0]] + 1
        return [[failing(mask, count) for count, mask in enumerate(found, first)]]

    monkeypatch.setattr(Matchers, "masks", own)
    monkeypatch.setattr(Matchers, "masks_ahead", ahead)
    engine, wanted, limit = llm.llm_engine._core, params("regex"), 1000
    (whole,) = llm.generate(PROMPT, wanted, use_tqdm=False)[0].outputs
    for limit in range(18, 23):
        engine.speculate(Speculation(Oracle(lambda _: whole.token_ids), 4))
        (sample,) = llm.generate(PROMPT, wanted, use_tqdm=False)[0].outputs
        assert (sample.token_ids, sample.finish_reason) == (whole.token_ids[:limit], "error")
        assert "too many states" in sample.error
        assert engine.stats().num_accepted_tokens > 8
