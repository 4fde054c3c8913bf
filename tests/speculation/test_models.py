"""Real workers: with drafts or without, the same tokens, and on the CPU the same logprobs."""

import asyncio
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import save_file

from ferrule import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from ferrule.conformance.tiny_models import LLAMA, QWEN2
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.worker.worker import Worker
from tests.speculation.guessing import NGRAM, ON_A_GPU, Oracle, make_drafts_free
from tests.support.hub import SMOL, model_folder

OPTIONS = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 4, "skip_tokenizer_init": True}
PROMPTS = np.random.default_rng(0).integers(250, size=(8, 20)).tolist()
FEW = {"allowed_token_ids": [3, 4, 5]}  # so that n-grams recur
PARAMS = [
    SamplingParams(max_tokens=48, seed=seed, logprobs=3, **fields)
    for seed, fields in enumerate(
        [
            {"temperature": 0},
            {"n": 2},
            {"temperature": 0.5, "top_k": 5, "top_p": 0.9, **FEW},
            {"min_p": 0.2, "prompt_logprobs": 1},
            {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
            {"min_tokens": 21, "stop_token_ids": [5], **FEW},
            {"logit_bias": {7: 6.0}},
            {"temperature": 0, **FEW},
        ]
    )
]


@pytest.fixture(autouse=True)
def _free_drafts(monkeypatch):
    make_drafts_free(monkeypatch)


def saved(model, folder):
    folder.mkdir(exist_ok=True)
    model.save(folder)
    return folder


def answers(llm, prompts=PROMPTS, params=PARAMS):
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [(output.prompt_logprobs, output.outputs) for output in outputs]


def counts(metrics):
    """Draft tokens, and those accepted."""
    by_name = {metric.name: metric for metric in metrics}
    by_position = [each.value for each in metrics if "position" in each.labels]
    assert by_position == sorted(by_position, reverse=True)
    assert sum(by_position) == by_name["vllm:spec_decode_num_accepted_tokens"].value
    return [by_name[f"vllm:spec_decode_num_{n}_tokens"].value for n in ("draft", "accepted")]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """It has a window in one of its layers."""
    folder = saved(QWEN2, tmp_path_factory.mktemp("target"))
    with LLM(folder, device="cpu", **OPTIONS) as llm:
        return folder, answers(llm)


@pytest.mark.parametrize("method", ["ngram", "another model", "itself"])
def test_outputs_are_the_same_to_the_bit(target, method, tmp_path):
    folder, expected = target
    draft = {"model": folder if method == "itself" else saved(LLAMA, tmp_path)}
    config = NGRAM if method == "ngram" else draft | {"num_speculative_tokens": 4}
    with LLM(folder, device="cpu", speculative_config=config, **OPTIONS) as llm:
        assert answers(llm) == expected
        assert answers(llm) == expected  # from the prefix cache
        num_drafted, num_accepted = counts(llm.get_metrics())
    assert num_accepted > 20
    # With the same noise, a model guesses its own draws but where min_tokens bans one.
    assert (num_accepted > 0.9 * num_drafted) == (method == "itself")


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ngram", "itself"])
def test_on_a_gpu_they_are_the_same_in_deterministic_mode(tmp_path, method):
    folder = saved(QWEN2, tmp_path)
    config = NGRAM if method == "ngram" else {"model": folder, "num_speculative_tokens": 4}
    options = OPTIONS | ON_A_GPU
    with LLM(folder, **options) as llm:
        expected = answers(llm)
    with LLM(folder, speculative_config=config, **options) as llm:
        assert answers(llm) == expected
        assert counts(llm.get_metrics())[1] > 20


def test_a_static_backend_compiles_nothing_more(tmp_path):
    folder, params = saved(LLAMA, tmp_path), SamplingParams(max_tokens=24, seed=1)
    options = OPTIONS | {"device": "static", "max_model_len": 48, "max_num_batched_tokens": 32}
    with LLM(folder, **options) as llm:
        expected = answers(llm, PROMPTS[:2], params)
        outputs = [samples[0].token_ids for _, samples in expected]
        engine = llm.llm_engine._core
        engine.speculate(Speculation(Oracle(lambda s: outputs[s.request_state.arrival % 2]), 4))
        assert answers(llm, PROMPTS[:2], params) == expected
        assert engine.stats().num_accepted_tokens > 20
        assert engine.stats().num_late_compilations == 0


def test_a_guess_that_overflows_harms_no_output(tmp_path):
    model, bad = replace(LLAMA, is_tied=False), 258
    model.weights["model.embed_tokens.weight"][bad] = math.nan
    save_file(model.weights, saved(model, tmp_path) / "model.safetensors")
    params = SamplingParams(max_tokens=40, seed=0, logprobs=0, logit_bias={bad: -100})
    with LLM(tmp_path, device="cpu", **OPTIONS) as llm:
        expected = answers(llm, PROMPTS[:1], params)
        proposer = Oracle(lambda _: [bad] * 40)
        llm.llm_engine._core.speculate(Speculation(proposer, 4))
        assert answers(llm, PROMPTS[:1], params) == expected
    assert expected[0][1][0].finish_reason == "length"
    assert proposer.num_calls == 1


def test_a_text_may_outgrow_the_draft_model(target, tmp_path):
    folder, expected = target
    path = saved(QWEN2, tmp_path) / "config.json"
    path.write_text(path.read_text().replace("4096", "32"))
    config = {"model": tmp_path, "num_speculative_tokens": 4}
    with LLM(folder, device="cpu", speculative_config=config, **OPTIONS) as llm:
        assert answers(llm, PROMPTS[:1], PARAMS[:1]) == expected[:1]
        assert 0 < counts(llm.get_metrics())[1] <= 12


def test_both_models_are_closed_at_the_end_or_when_their_vocabularies_differ(
    target, tmp_path, monkeypatch
):
    closed, close, (folder, _) = [], Worker.close, target
    monkeypatch.setattr(Worker, "close", lambda self: (closed.append(self.info), close(self)))
    config = {"model": folder, "num_speculative_tokens": 4}
    LLM(folder, device="cpu", speculative_config=config, **OPTIONS).close()
    config["model"] = saved(replace(LLAMA, vocab_size=300), tmp_path)
    with pytest.raises(ValueError, match=r"vocabulary of 300 tokens and .* one of 259"):
        LLM(folder, device="cpu", speculative_config=config, **OPTIONS)
    assert [info.vocab_size for info in closed] == [259, 259, 259, 300]


def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path):
    from tokenizers import Tokenizer, models

    for name, step in (("target", 1), ("draft", -1)):
        words = {f"w{i}": token_id for token_id, i in enumerate(range(259)[::step])}
        (tmp_path / name).mkdir()
        path = saved(LLAMA, tmp_path / name) / "tokenizer.json"
        Tokenizer(models.WordLevel(words, "w0")).save(str(path))
    config = {"model": tmp_path / "draft", "num_speculative_tokens": 4}
    with pytest.raises(
        ValueError, match="different tokenizers: 258 ids differ, and id 0 is 'w258'"
    ):
        LLM(tmp_path / "target", device="cpu", speculative_config=config, **OPTIONS)


def test_a_draft_model_comes_out_of_the_targets_share_of_memory(target, monkeypatch):
    shares, start, (folder, _) = [], Worker.__init__, target

    def noted(worker, config):
        shares.append(config.options.memory_utilization)
        start(worker, config)

    monkeypatch.setattr(Worker, "__init__", noted)
    monkeypatch.setattr("ferrule_cpu.memory.CpuMemory.free_bytes", lambda _: 2**29)
    config = {"model": folder, "num_speculative_tokens": 4}
    LLM(folder, device="cpu", speculative_config=config, **OPTIONS).close()
    assert shares[0] == 0.92
    assert 0 < shares[1] < 0.92 * (1 - 2**25 / 2**29)  # its cache alone takes 32 MiB


def test_generating_in_one_process_needs_no_msgspec(target):
    program = (
        "import sys; sys.modules['msgspec'] = None\n"
        "from ferrule import LLM\n"
        f"llm = LLM(sys.argv[1], device='cpu', speculative_config={NGRAM}, **{OPTIONS})\n"
        "llm.generate([[1, 2, 1, 2]])"
    )
    subprocess.run([sys.executable, "-c", program, target[0]], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["pipeline_parallel_size", "data_parallel_size"])
def test_streams_from_other_processes(target, size):
    folder, expected = target

    async def stream():
        options = OPTIONS | {size: 2, "device": "cpu", "speculative_config": NGRAM}
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(str(folder), **options))
        try:
            outputs = [output async for output in engine.generate(PROMPTS[7], PARAMS[7], "a")]
            return outputs[-1].outputs, counts(engine.get_metrics())
        finally:
            engine.shutdown()

    samples, (num_drafted, _) = asyncio.run(stream())
    assert samples == expected[7][1]
    assert num_drafted > 0


@pytest.mark.slow
def test_a_stop_string_in_the_middle_of_a_draft():
    text = "The quick brown fox jumps over the lazy dog, and then sleeps in the warm sun.\n"
    words = ["jumps", "over", "the", "lazy", "dog", "then"]
    params = [SamplingParams(temperature=0, max_tokens=30, logprobs=1, stop=w) for w in words]
    prompts, results = [text * 3 + "The"] * len(words), []
    for config in (None, NGRAM):
        with LLM(model_folder(SMOL), device="cpu", speculative_config=config) as llm:
            results.append(answers(llm, prompts, params))
            _, num_accepted = counts(llm.get_metrics())
    assert results[0] == results[1]
    assert [samples[0].stop_reason for _, samples in results[1]] == words
    assert num_accepted > 10
