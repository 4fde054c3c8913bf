"""`LLM` around a tiny random model, and Pythia where size matters."""

import math
import weakref

import pytest
from safetensors.torch import load_file, save_file

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.frontend.model_defaults import ModelDefaults
from ferrule.sampling_params import StructuredOutputsParams
from ferrule.text.detokenizer import TextStream
from ferrule.v1.metrics.reader import Histogram
from ferrule.worker.worker import Worker
from tests.support.text import PYTHIA
from tests.support.tiny_models import save_quick_llama


def figures(llm):
    return {m.name: m.count if isinstance(m, Histogram) else m.value for m in llm.get_metrics()}


def forced(token_id, **options):
    return SamplingParams(logit_bias={token_id: 100}, max_tokens=3, **options)


def test_the_generation_config_gives_defaults_and_every_eos(make_tiny):
    config = {"temperature": 0.5, "max_new_tokens": 5, "eos_token_id": [2, 7, 9999]}
    llm = make_tiny(config, override_generation_config={"top_k": 3})
    expected = SamplingParams(temperature=0.5, max_tokens=5, top_k=3)
    assert llm.get_default_sampling_params() == expected
    outputs = llm.generate([[5]] * 3, [forced(2), forced(7), forced(7, ignore_eos=True)])
    ends = [(o.outputs[0].token_ids, o.outputs[0].stop_reason) for o in outputs]
    assert ends == [([2], None), ([7], 7), ([7, 7, 7], None)]

    plain = make_tiny(config, generation_config="vllm")
    assert plain.get_default_sampling_params() == SamplingParams()
    assert plain.generate([5], forced(7))[0].outputs[0].finish_reason == "stop"


def test_suppressed_tokens_come_only_to_a_request_that_names_them(make_tiny):
    def first(llm, **options):
        params = SamplingParams(temperature=0, max_tokens=1, **options)
        return llm.generate([5], params)[0].outputs[0].token_ids[0]

    best = first(make_tiny({}))
    llm = make_tiny(config := {"suppress_tokens": [best, 9999]})
    assert first(llm) == first(llm, logit_bias={best + 1: -1}) != best
    assert first(llm, logit_bias={best: 0}) == first(llm, allowed_token_ids=[best]) == best
    assert first(make_tiny(config, override_generation_config={"suppress_tokens": []})) == best


def test_a_wrapper_with_no_generation_config_has_its_text_models_eos(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 7}}')
    assert ModelDefaults.load(EngineArgs(str(tmp_path))).eos_token_ids == (7,)


def test_the_generation_config_gives_penalties_and_keeps_special_tokens(make_tiny):
    config = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "skip_special_tokens": False}
    assert make_tiny(config).get_default_sampling_params() == SamplingParams(**config)


def test_chat_has_one_bos(make_tiny):
    """vllm#9519"""
    llm, messages = make_tiny(), [{"role": "user", "content": "Hi"}]
    tokenizer = llm.get_tokenizer()
    assert tokenizer.encode("Hi")[0] == 1
    for output in llm.chat([messages, messages]):
        assert output.prompt_token_ids == tokenizer.apply_chat_template(messages)["input_ids"]
        assert output.prompt_token_ids.count(1) == 1


def test_all_logprobs_sum_to_one_past_the_tokenizers_last_id(make_tiny):
    sample = make_tiny(max_logprobs=-1).generate([5], forced(319, logprobs=-1))[0].outputs[0]
    assert (sample.text, sample.token_ids, len(sample.logprobs[0])) == ("", [319] * 3, 320)
    assert sum(math.exp(e.logprob) for e in sample.logprobs[0].values()) == pytest.approx(1, 1e-4)


def test_with_no_tokenizer_ids_work_and_text_is_refused(make_tiny):
    llm = make_tiny(skip_tokenizer_init=True)
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    sample = llm.generate([5, 6], params)[0].outputs[0]
    assert (sample.text, len(sample.token_ids), sample.finish_reason) == ("", 126, "length")
    for prompt, options in (("Hi", {}), ([5], {"stop": "a"}), ([5], {"bad_words": ["a"]})):
        with pytest.raises(ValueError, match="skip_tokenizer_init"):
            llm.generate(prompt, SamplingParams(**options))


def test_bans_that_leave_no_first_token_are_refused_and_one_token_is_enough(make_tiny):
    llm = make_tiny()
    (word,) = llm.get_tokenizer().encode("<unk>", add_special_tokens=False)
    bans = {"logit_bias": {7: -math.inf}, "bad_words": ["<unk>"], "min_tokens": 1, "max_tokens": 1}
    others = dict.fromkeys(set(range(320)) - {2, word}, -math.inf)
    for options, message in (
        ({"allowed_token_ids": [7]}, "all 1 of allowed_token_ids are forbidden by logit_bias;"),
        ({"allowed_token_ids": [2, word]}, "all 2 of .* by bad_words and min_tokens, which"),
        ({"logit_bias": others}, "all 320 tokens .* by logit_bias and bad_words and min_tokens"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.generate([5], SamplingParams(**bans | options))
    del others[9]
    for options in ({"allowed_token_ids": [2, 7, 9, word]}, {"logit_bias": others}):
        assert llm.generate([5], SamplingParams(**bans | options))[0].outputs[0].token_ids == [9]


@pytest.mark.parametrize(("given", "num_blocks", "longest"), [(-1, 3, 48), ("auto", 20, 128)])
def test_the_longest_context_that_fits(make_tiny, given, num_blocks, longest):
    llm = make_tiny(max_model_len=given, num_gpu_blocks_override=num_blocks, block_size=16)
    assert llm.llm_engine.max_model_len == longest
    (output,) = llm.generate([5], SamplingParams(max_tokens=1000, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == longest - 1


def test_a_sample_with_no_token_to_draw_is_logged(make_tiny, caplog):
    only_yes = StructuredOutputsParams(choice=["yes"])
    hopeless = SamplingParams(n=3, allowed_token_ids=[2], structured_outputs=only_yes)
    failed, fine = make_tiny().generate([[5], [5]], [hopeless, forced(9)])
    assert [sample.finish_reason for sample in failed.outputs] == ["error"] * 3
    assert fine.outputs[0].token_ids == [9, 9, 9]
    assert caplog.text.count("forbid every token") == 1


def test_a_token_that_gives_nan_spoils_no_later_request_with_its_prefix(tmp_path):
    path = save_quick_llama(tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.embed_tokens.weight"][7] = math.nan
    save_file(weights, path)
    prefix, params = list(range(10, 26)), SamplingParams(temperature=0, max_tokens=3)
    # A chunk of 7 holds the end of the prefix's block together with the token after it.
    with LLM(tmp_path, device="cpu", skip_tokenizer_init=True, max_num_batched_tokens=7) as llm:
        expected = llm.generate([*prefix, 8], params)[0].outputs
        assert expected[0].finish_reason == "length"
        assert llm.reset_prefix_cache()
        assert llm.generate([*prefix, 7, 9], params)[0].outputs[0].finish_reason == "error"
        for num_cached_tokens in (0, 16):
            (output,) = llm.generate([*prefix, 8], params)
            assert (output.outputs, output.num_cached_tokens) == (expected, num_cached_tokens)


def test_prefixes_are_cached_by_salt_until_reset(make_tiny):
    llm = make_tiny(block_size=16)

    def num_cached(salt):
        prompt = {"prompt_token_ids": list(range(40)), "cache_salt": salt}
        return llm.generate(prompt, forced(9))[0].num_cached_tokens

    assert [num_cached(salt) for salt in ("a", "a", "b", None)] == [0, 32, 0, 0]
    assert llm.reset_prefix_cache()
    assert num_cached("a") == 0


def test_metrics_show_that_a_low_priority_goes_first(make_tiny):
    options = {"max_num_batched_tokens": 16, "scheduling_policy": "priority"}
    llm = make_tiny(disable_log_stats=False, **options)
    late, early = llm.generate([[5] * 40, [6] * 40], forced(9), priority=[1, 0])
    assert early.metrics.queued_ts < early.metrics.first_token_ts < late.metrics.first_token_ts
    assert early.metrics.num_generation_tokens == 3
    counts = figures(llm)
    assert (counts["vllm:prompt_tokens"], counts["vllm:generation_tokens"]) == (80, 6)
    assert counts["vllm:time_to_first_token_seconds"] == 2


def test_by_default_a_priority_jumps_no_queue(make_tiny, caplog):
    llm = make_tiny(disable_log_stats=False, max_num_batched_tokens=16)
    outputs = llm.generate([[5] * 40, [6] * 40, [7] * 40], forced(9), priority=[1, 0, -1])
    first, second, third = (output.metrics.first_token_ts for output in outputs)
    assert first < second < third
    assert caplog.text.count("scheduling_policy='priority'") == 1


def test_offline_text_is_not_made_token_by_token(make_tiny, monkeypatch):
    llm = make_tiny()
    monkeypatch.delattr(TextStream, "add")
    token_id = llm.get_tokenizer().convert_tokens_to_ids("▁a")
    assert llm.generate("Hi", forced(token_id))[0].outputs[0].text == " a a a"


def test_an_aborted_request_frees_its_id_and_blocks(make_tiny):
    llm = make_tiny()
    llm.llm_engine.add_request("a", "Hi", SamplingParams(n=20, ignore_eos=True))
    assert not llm.llm_engine.step()[0].finished
    llm.llm_engine.abort_request(["a", "unknown"])
    assert not llm.llm_engine.has_unfinished_requests()
    assert figures(llm)["vllm:kv_cache_usage_perc"] == 0
    assert llm.llm_engine.add_request("a", "Hi", SamplingParams()) == "a"


@pytest.mark.parametrize(
    "where",
    [
        "ferrule.worker.worker.Worker.execute",
        "ferrule.scheduling.scheduler.Scheduler._make_sample",
        "ferrule.frontend.samples.Sample.add",
    ],
)
def test_an_interrupt_leaves_the_llm_usable(make_tiny, monkeypatch, where):
    llm, params = make_tiny(), SamplingParams(n=3, seed=0)
    expected = llm.generate("Hi", params)[0].outputs

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(where, interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["Hi", "a"], params)
    assert llm.generate("Hi", params)[0].outputs == expected
    assert figures(llm)["vllm:kv_cache_usage_perc"] == 0


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_closed_or_dropped_llm_lets_its_model_go(make_tiny, is_dropped):
    llm = make_tiny()
    llm.generate("Hi")
    assert isinstance(llm.llm_engine._core._executor, Worker)
    runner = weakref.ref(llm.llm_engine._core._executor._runner)
    if is_dropped:
        del llm
    else:
        with llm:
            llm.close()
        with pytest.raises(RuntimeError, match="closed"):
            llm.generate("Hi")
    assert runner() is None


def test_a_request_larger_than_the_cache_is_refused():
    """vllm#35541"""
    with LLM(PYTHIA, device="cpu", num_gpu_blocks_override=8, block_size=16) as llm:
        with pytest.raises(ValueError, match=r"300 prompt tokens.*holds 128 tokens"):
            llm.generate([5] * 300)
        assert llm.generate([5] * 5)[0].finished


def test_more_samples_than_rows_decode_to_the_end_under_preemption():
    """vllm#6646. The cache cannot hold the samples that start together once they grow."""
    params = SamplingParams(n=300, max_tokens=36, ignore_eos=True, seed=0)
    sizes = {"max_num_seqs": 256, "block_size": 16, "num_gpu_blocks_override": 200}
    with LLM(PYTHIA, device="cpu", **sizes) as llm:
        (output,) = llm.generate(list(range(1000, 1033)), params, use_tqdm=False)
        assert figures(llm)["vllm:num_preemptions"] > 0
    assert [(s.index, len(s.token_ids)) for s in output.outputs] == [(i, 36) for i in range(300)]


@pytest.mark.parametrize(("num_prompts", "n"), [(100, 300), (1, 4096)])
def test_any_n_finishes_with_work_linear_in_n(num_prompts, n):
    """vllm#6646. A prompt's two whole blocks are computed once, and its last token n times."""
    prompts = [list(range(1000 + index, 1033 + index)) for index in range(num_prompts)]
    sizes = {"max_num_seqs": 256, "block_size": 16, "num_gpu_blocks_override": 300}
    with LLM(PYTHIA, device="cpu", enable_prefix_caching=False, **sizes) as llm:
        outputs = llm.generate(prompts, SamplingParams(n=n, max_tokens=1), use_tqdm=False)
        counts = figures(llm)
    for output in outputs:
        assert [(s.index, len(s.token_ids)) for s in output.outputs] == [(i, 1) for i in range(n)]
        assert len({sample.text for sample in output.outputs}) > 1
        assert {sample.finish_reason for sample in output.outputs} <= {"length", "stop"}
    assert counts["ferrule:computed_tokens"] == num_prompts * (32 + n)
    assert counts["vllm:kv_cache_usage_perc"] == 0
