"""One engine for all tests, each of which runs an event loop of its own."""

import asyncio
import copy
import json
import os
import pickle
import signal
import threading
from unittest.mock import AsyncMock, Mock

import psutil
import pytest

from ferrule import LLM, SamplingParams, TokensPrompt
from ferrule.engine.arg_utils import AsyncEngineArgs
from ferrule.engine.async_llm_engine import AsyncLLMEngine
from ferrule.lora.request import LoRARequest
from ferrule.sampling_params import RequestOutputKind
from ferrule.server.args import ServerArgs
from ferrule.server.completions.logprobs import LogprobWriter
from ferrule.server.errors import ApiError
from ferrule.server.service import Service
from ferrule.utils import random_uuid
from ferrule.v1.engine.async_llm import AsyncLLM
from tests.support.hub import PYTHIA_14M, model_folder

pytestmark = pytest.mark.xdist_group("async_engine")

OPTIONS = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4}
ENDLESS = SamplingParams(max_tokens=1400, ignore_eos=True, output_kind=RequestOutputKind.DELTA)


@pytest.fixture(scope="module")
def engine():
    with AsyncLLM.from_engine_args(AsyncEngineArgs(model_folder(PYTHIA_14M), **OPTIONS)) as engine:
        yield engine


async def collect(engine, params, prompt="Hi", request_id=None):
    return [each async for each in engine.generate(prompt, params, request_id or random_uuid())]


def metric(engine, name):
    return next(each.value for each in engine.get_metrics() if each.name == f"vllm:{name}")


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def until_idle(engine):
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    await until(lambda: not any(metric(engine, name) for name in names))


def test_every_kind_of_output_comes_to_what_llm_gives(engine):
    options = {"n": 3, "seed": 2**64 - 9, "logprobs": 2, "prompt_logprobs": 1, "stop": "e "}
    options |= {"bad_words": ["the end"], "logit_bias": {5: -float("inf")}, "top_k": 50}
    prompt = "Once upon a time"
    with LLM(model_folder(PYTHIA_14M), **OPTIONS) as llm:
        (expected,) = llm.generate(prompt, SamplingParams(**options), use_tqdm=False)

    async def main():
        every = (SamplingParams(output_kind=kind, **options) for kind in RequestOutputKind)
        return await asyncio.gather(*(collect(engine, params, prompt) for params in every))

    cumulative, deltas, (final,) = asyncio.run(main())
    assert cumulative[-1].outputs == final.outputs == expected.outputs
    assert final.prompt_logprobs == deltas[0].prompt_logprobs == expected.prompt_logprobs
    for sample in expected.outputs:
        pieces = [each for delta in deltas for each in delta.outputs if each.index == sample.index]
        assert "".join(piece.text for piece in pieces) == sample.text
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]


def test_the_tokenizer_works_with_and_without_await(engine):
    async def main():
        tokenizer = await engine.get_tokenizer()
        prompt = TokensPrompt(prompt_token_ids=tokenizer.encode("Hi there"))
        return tokenizer, (await collect(engine, SamplingParams(), prompt, "id"))[-1]

    tokenizer, output = asyncio.run(main())
    plain = engine.get_tokenizer()
    assert AsyncLLM is AsyncLLMEngine
    assert isinstance(plain, type(tokenizer))
    for each in (plain, copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))):
        assert (output.request_id, output.prompt_token_ids) == ("id", each("Hi there").input_ids)


def test_a_caller_that_falls_behind_gets_one_merged_delta(engine):
    async def main():
        params = SamplingParams(max_tokens=50, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
        outputs = engine.generate("Hi", params, "slow")
        first = await anext(outputs)
        await until_idle(engine)
        return [first, *[output async for output in outputs]]

    outputs = asyncio.run(main())
    assert len(outputs) <= 2
    assert sum(len(output.outputs[0].token_ids) for output in outputs) == 50


@pytest.mark.parametrize("prompt", ["Hi", "a long prompt " * 200], ids=["running", "tokenising"])
def test_abort_gives_a_last_output_and_frees_the_id(engine, prompt):
    async def main():
        task = asyncio.create_task(collect(engine, ENDLESS, prompt, "a"))
        await asyncio.sleep(0)
        with pytest.raises(ValueError, match="in use"):
            await collect(engine, ENDLESS, request_id="a")
        await engine.abort(["unknown", "a"])
        last = (await task)[-1]
        assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
        again = await collect(engine, SamplingParams(allowed_token_ids=[9]), request_id="a")
        assert again[-1].outputs[0].token_ids == [9] * 16
        await until_idle(engine)

    asyncio.run(main())


def test_cancelling_or_leaving_the_loop_aborts(engine):
    async def main():
        before = metric(engine, "generation_tokens")
        task = asyncio.create_task(collect(engine, ENDLESS))
        async for _ in engine.generate("Hi", ENDLESS, "left"):
            assert not await engine.reset_prefix_cache()
            break
        task.cancel()
        await until_idle(engine)
        assert metric(engine, "generation_tokens") - before < 1400
        assert await engine.reset_prefix_cache()

    asyncio.run(main())


def test_bad_input_raises_and_the_engine_lives_on(engine):
    async def main():
        for prompt in ("", [10**6], [5] * 2048):
            with pytest.raises(ValueError, match="prompt"):
                await collect(engine, SamplingParams(), prompt, "bad")
        with pytest.raises(ValueError, match="LoRA"):
            await engine.add_lora(LoRARequest("a", 1))
        await engine.check_health()
        assert (await collect(engine, SamplingParams(), request_id="bad"))[-1].finished

    asyncio.run(main())
    assert (engine.is_running, engine.errored) == (True, False)


def test_submitting_never_waits_for_the_engine(engine):
    """These requests are far more than the socket holds."""
    (child,) = (
        c for c in psutil.Process().children() if "ferrule.cluster.engine_main" in c.cmdline()
    )

    async def main():
        os.kill(child.pid, signal.SIGSTOP)
        try:
            params = SamplingParams(max_tokens=1, allowed_token_ids=list(range(50_000)))
            tasks = [asyncio.create_task(collect(engine, params)) for _ in range(8)]
            await until(lambda: metric(engine, "num_requests_waiting") == 8)
        finally:
            os.kill(child.pid, signal.SIGCONT)
        assert all(outputs[-1].finished for outputs in await asyncio.gather(*tasks))

    asyncio.run(main())


def test_the_service_answers_without_http(engine):
    service = Service(engine, ServerArgs())

    async def status(path, body):
        with pytest.raises(ApiError) as caught:
            await service.reply(path, body)
        return caught.value.status

    async def main():
        reply = await service.reply("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
        assert reply["usage"]["completion_tokens"] == 1
        assert await status("/v1/embeddings", {}) == 404
        for body in (None, {"prompt": "\ud800"}, {"prompt": "Hi", "stream": True}):
            assert await status("/v1/completions", body) == 400

    asyncio.run(main())


def test_a_paused_readers_backlog_is_written_off_the_event_loop(engine, monkeypatch):
    write, on_the_loop = LogprobWriter.for_completion, []

    def spy(self, token_ids, *others):
        if threading.current_thread() is threading.main_thread():
            on_the_loop.extend(token_ids)
        return write(self, token_ids, *others)

    async def pause(_):
        await until_idle(engine)

    monkeypatch.setattr(LogprobWriter, "for_completion", spy)
    sink = AsyncMock(begin=pause)
    body = {"prompt": "Hi", "n": 4, "max_tokens": 80, "ignore_eos": True, "logprobs": 1}
    data = json.dumps(body | {"stream": True}).encode()
    asyncio.run(Service(engine, ServerArgs()).answer("/v1/completions", data, None, sink))
    *frames, _, _ = sink.end.call_args.args[0].split(b"\n\n")
    choices = [json.loads(frame.removeprefix(b"data: "))["choices"][0] for frame in frames]
    assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [80] * 4
    assert not on_the_loop


def test_bad_words_are_tokenised_once_for_all_prompts(engine, monkeypatch):
    service = Service(engine, ServerArgs())
    encode = Mock(wraps=service.intake.tokenizer.encode)
    monkeypatch.setattr(service.intake.tokenizer, "encode", encode)
    body = {"prompt": [[5]] * 3, "max_tokens": 1, "bad_words": ["once"]}
    assert len(asyncio.run(service.reply("/v1/completions", body))["choices"]) == 3
    assert [call.args[0] for call in encode.call_args_list] == ["once", " once"]
