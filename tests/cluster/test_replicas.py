"""Replicas behind one engine."""

import asyncio
import json
import random

import numpy as np
import psutil
import pytest

from ferrule import LLM, AsyncEngineArgs, AsyncLLMEngine, EngineArgs, LLMEngine
from ferrule.cluster.router import Router
from ferrule.scheduling.request import Request
from ferrule.v1.engine.exceptions import EngineDeadError
from tests.cluster.helpers import (
    PROMPTS,
    assert_answers_rightly,
    generate,
    in_time,
    open_stream,
    params,
    wait_until_gone,
)
from tests.cluster.simulated import answer
from tests.support.server import serve, wait_for
from tests.support.simulator import make_info


def request(prompt_ids, **options):
    return Request(request_id="", prompt_ids=np.array(prompt_ids, np.int32), **options)


def metrics(engine):
    return {each.name: getattr(each, "value", None) for each in engine.get_metrics()}


def finish(engine):
    done = {}
    while engine.has_unfinished_requests():
        done |= {output.request_id: output.outputs for output in engine.step() if output.finished}
    return done


def test_the_router_follows_a_prefix_until_its_replica_is_busier_than_the_prefix_is_long():
    router, prefix = Router(2, make_info(), prefix_caching=True), [1] * 40
    router.release(router.book(request(prefix), [0, 1]))
    chosen = [router.book(request([*prefix, 2], max_tokens=15), [0, 1]).replica for _ in range(5)]
    assert chosen == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("cause", ["off", "salt", "evicted", "reset"])
def test_the_router_takes_turns_where_no_prefix_is_cached(cause):
    router = Router(2, make_info(num_blocks=10), prefix_caching=cause != "off")
    router.release(router.book(request([1] * 41), [0, 1]))
    if cause == "evicted":
        router.release(router.book(request([2] * 41), [0]))
    if cause == "reset":
        router.forget_prefixes()
    again = request([1] * 41, cache_salt="other" if cause == "salt" else None)
    assert router.book(again, [0, 1]).replica == 1


def test_replicas_of_several_ranks_answer_as_one_engine(simulation):
    before = psutil.Process().children()
    with LLM(**simulation.args(data_parallel_size=2, tensor_parallel_size=2)) as llm:
        assert_answers_rightly(llm)
        assert metrics(llm)["vllm:generation_tokens"] == len(PROMPTS) * 2 * 12
        assert metrics(llm)["vllm:prompt_tokens"] == sum(map(len, PROMPTS))

        samples = generate(llm, [[4]] * 4, params(seed=None))
        seeds = random.Random(0)  # as one engine draws them
        assert samples == [[answer([4], seeds.getrandbits(64), 12)] for _ in range(4)]

        def num_cached():
            (output,) = llm.generate({"prompt_token_ids": [5] * 41}, params(1), use_tqdm=False)
            return output.num_cached_tokens

        assert [num_cached() for _ in range(3)] == [0, 40, 40]
        assert llm.reset_prefix_cache()
        assert [num_cached() for _ in range(2)] == [0, 40]
        workers = simulation.workers()
    places = [(r["device_index"], r["num_local_workers"]) for r in simulation.records()]
    assert places == [(0, 4), (1, 4), (2, 4), (3, 4)]
    assert sum(record["progress"] for record in simulation.records()) == 1
    assert not any(worker.is_running() for worker in workers)
    assert psutil.Process().children() == before


def test_one_replicas_start_up_error_ends_the_others(simulation):
    before = psutil.Process().children()
    simulation.order("hold-load-0", "fail-load-1")
    with pytest.raises(MemoryError, match="the device is full"):
        LLM(**simulation.args(data_parallel_size=2))
    assert psutil.Process().children() == before


def test_a_stuck_replica_holds_up_no_other_and_then_loses_its_requests_to_them(simulation):
    args = simulation.args(data_parallel_size=2, distributed_timeout_seconds=2)
    with LLMEngine(EngineArgs(**args)) as engine:
        engine.add_request("a", [9], params(400))
        engine.abort_request("a")  # and its news must not reach the next of that name
        simulation.order("hold-step-1")
        for name, prompt in (("a", [1]), ("b", [2])):
            engine.add_request(name, prompt, params())
        done = finish(engine)
        assert list(done) == ["b", "a"]
        tokens = [list(done[name][0].token_ids) for name in "ab"]
        assert tokens == [answer([1], 7, 12), answer([2], 7, 12)]
        assert [psutil.pid_exists(r["pid"]) for r in simulation.records()] == [True, False]


def test_a_dead_replicas_requests_move_or_fail_and_the_last_ends_the_engine(simulation):
    async def rest(stream):
        return [output async for output in stream][-1].outputs

    async def main(engine):
        simulation.order("slow-step")
        streams = [engine.generate([at], params(400, n=2), f"early {at}") for at in range(2)]
        for stream in streams:
            await anext(stream)
        simulation.order("hold-step-0", "hold-step-1")
        await asyncio.sleep(0.2)
        queued = [
            asyncio.create_task(rest(engine.generate(prompt, params(), str(prompt))))
            for prompt in PROMPTS
        ]
        await asyncio.sleep(0.2)
        first, second = simulation.workers()
        first.kill()
        assert [sample.finish_reason for sample in await rest(streams[0])] == ["error"] * 2
        simulation.lift("slow-step")
        simulation.lift("hold-step-1")
        moved = [list(samples[0].token_ids) for samples in await asyncio.gather(*queued)]
        assert moved == [answer(prompt, 7, 12) for prompt in PROMPTS]
        assert list((await rest(streams[1]))[1].token_ids) == answer([1], 7, 400, 1)
        await engine.check_health()

        second.kill()
        with pytest.raises(EngineDeadError, match="no replica is left; replica 1's process was"):
            await rest(engine.generate([1], params(), "late"))

    with AsyncLLMEngine(AsyncEngineArgs(**simulation.args(data_parallel_size=2))) as engine:
        asyncio.run(main(engine))


def test_a_served_stream_names_its_dead_replica_and_the_server_goes_on(
    simulation, server_env, record_property
):
    simulation.order("slow-step")
    flags = simulation.flags(data_parallel_size=2, pipeline_parallel_size=2)
    with serve(*flags, env=server_env) as server:
        workers, children = simulation.workers(), server.children()
        with (
            open_stream(server, [1], 500) as stream,
            in_time(record_property, "A replica's rank killed while streaming"),
        ):
            workers[1].kill()
            frames = stream.read().decode().split("\n\n")
            wait_until_gone(workers[:2])
        (error,) = [json.loads(frame[6:])["error"] for frame in frames if '{"error"' in frame]
        assert "replica 0" in error["message"]
        assert f"rank 1 (process {workers[1].pid}) was killed" in error["message"]

        reply = server.post("/v1/completions", {"model": server.model, "prompt": [1]})
        assert (reply.status, server.get("/health").status) == (200, 200)
        server.wait_until_idle()
        with in_time(record_property, "The last replica's rank killed"):
            workers[2].kill()
            wait_for(lambda: server.get("/health").status == 503)
            wait_until_gone(children)
