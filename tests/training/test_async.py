"""The same across a process, with requests that come and go meanwhile."""

import asyncio
from unittest.mock import Mock

import pytest
import torch

from ferrule import AsyncEngineArgs, AsyncLLMEngine, EngineNotReadyError, SamplingParams
from ferrule.frontend import dispatcher
from tests.training.policies import EVERY_LOGPROB, EXTENSION, PROMPTS, SMALL, rows

MANY = SamplingParams(max_tokens=120, n=32, ignore_eos=True)


def start(policy, **options):
    options |= {"device": "cpu", "worker_extension_cls": EXTENSION}
    return AsyncLLMEngine(AsyncEngineArgs(str(policy.folder), **SMALL | options))


@pytest.fixture(scope="module")
def engine(old):
    with start(old) as engine:
        yield engine


async def last(stream):
    return [output async for output in stream][-1]


async def answers(engine):
    return rows([await last(engine.generate(x, EVERY_LOGPROB, "answers")) for x in PROMPTS])


async def begun(engine):
    """A task for a request that has its first token, and thousands to go."""
    await anext(stream := engine.generate(PROMPTS[1], MANY, "begun"))
    return asyncio.create_task(last(stream))


def test_an_update_in_a_pause(engine, old, new, expected):
    async def run():
        first = await engine.update_weights(old.folder)
        assert await answers(engine) == expected[old]
        kept = await begun(engine)
        await engine.pause_generation(mode="keep", clear_cache=False)
        queued = asyncio.create_task(answers(engine))
        with pytest.raises(ValueError, match="has shape"):
            await engine.update_weights({"model.norm.weight": torch.ones(1)})
        assert await engine.update_weights(new.tensors.items()) == first + 1
        assert (await engine.is_paused(), kept.done(), queued.done()) == (True, False, False)
        await engine.resume_generation()
        output = await kept
        assert {len(sample.token_ids) for sample in output.outputs} == {120}
        assert (output.first_weight_version, output.weight_version) == (first, first + 1)
        assert await queued == expected[new]

    asyncio.run(run())


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_the_requests_in_flight(engine, mode, reason):
    async def run():
        in_flight = await begun(engine)
        pausing = asyncio.create_task(engine.pause_generation(mode=mode))
        later = asyncio.create_task(last(engine.generate(PROMPTS[1], EVERY_LOGPROB, "later")))
        await pausing
        assert (await in_flight).outputs[-1].finish_reason == reason
        assert not (await asyncio.wait([later], timeout=0.1))[0]
        await engine.resume_generation()
        assert (await later).outputs[0].finish_reason == "length"

    asyncio.run(run())


def test_requests_wait_for_a_sleeper_and_not_for_lost_weights(engine, new, expected):
    async def run():
        await engine.sleep(level=2)
        waiting = asyncio.create_task(answers(engine))
        await engine.wake_up(["weights"])
        assert await engine.is_sleeping()
        await engine.wake_up()
        with pytest.raises(EngineNotReadyError, match="lacks some of its weights"):
            await last(engine.generate(PROMPTS[1], EVERY_LOGPROB, "refused"))
        await engine.update_weights(new.folder)
        assert await waiting == expected[new]

    asyncio.run(run())


@pytest.mark.parametrize(
    ("halt", "way_out"), [("sleep", "wake_up"), ("pause_generation", "resume_generation")]
)
def test_requests_do_not_wait_in_silence(engine, monkeypatch, halt, way_out):
    async def run():
        warned = asyncio.Event()
        warning.side_effect = lambda *_: warned.set()
        waiting = asyncio.create_task(answers(engine))
        await asyncio.wait_for(warned.wait(), 30)
        await getattr(engine, way_out)()
        assert len(await waiting) == 6

    monkeypatch.setattr(dispatcher, "_REMINDER_SECONDS", 0.01)
    monkeypatch.setattr(dispatcher.logger, "warning", warning := Mock())
    asyncio.run(getattr(engine, halt)())
    asyncio.run(run())
    assert f"call {way_out}()" in warning.call_args.args[1]


@pytest.mark.slow
def test_a_trainer_broadcasts_to_two_ranks(old, new, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    path, shapes = str(tmp_path / "store"), {name: x.shape for name, x in new.tensors.items()}

    def send():
        group = torch.distributed.ProcessGroupGloo(torch.distributed.FileStore(path, 3), 0, 3)
        for tensor in new.tensors.values():
            group.broadcast(tensor.float(), 0).wait()

    async def run(engine):
        await answers(engine)
        sending = asyncio.create_task(asyncio.to_thread(send))
        await engine.collective_rpc("join", args=[path, 3])
        await engine.collective_rpc("receive", args=[{k: list(x) for k, x in shapes.items()}])
        await sending
        return engine.weight_version, await answers(engine)

    with start(old, tensor_parallel_size=2) as engine:
        assert asyncio.run(run(engine)) == (1, new.answers(device="cpu", tensor_parallel_size=2))
