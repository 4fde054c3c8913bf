"""Worker processes: their steps, their start-up and their faults."""

import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest

from ferrule import LLM
from ferrule.cluster import supervisor
from ferrule.cluster.supervisor import Supervisor
from ferrule.cluster.worker_group import LocalWorkerGroup, ParallelSizes
from ferrule.scheduling.request import Request
from ferrule.worker.phases import Phase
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
from tests.support.server import launch, serve, wait_for
from tests.support.simulator import VOCAB_SIZE, expected_tokens


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before
    assert "ferrule-supervisor" not in [thread.name for thread in threading.enumerate()]


def test_each_rank_gets_its_place_and_one_speaks_for_all(simulation, caplog):
    caplog.set_level(logging.INFO, "ferrule")
    with LLM(**simulation.args(tensor_parallel_size=2, pipeline_parallel_size=2)) as llm:
        assert_answers_rightly(llm)
        last = 2**64 - 1
        assert generate(llm, [[1]], params(n=2, seed=last))[0][1] == answer([1], 0, 12)
    names = ("stage", "tensor_rank", "device_index", "num_local_workers", "progress")
    assert [tuple(record[name] for name in names) for record in simulation.records()] == [
        (0, 0, 0, 4, True),
        (0, 1, 1, 4, False),
        (1, 0, 2, 4, False),
        (1, 1, 3, 4, False),
    ]
    said = [record.message for record in caplog.records if record.name == "ferrule.simulated"]
    assert sorted(said) == ["Loading", "The cache is small"]


@pytest.mark.parametrize("overlap", [0, 2])
def test_a_worker_starts_as_many_steps_ahead_as_its_backend_asks(simulation, overlap):
    with LLM(**simulation.args(overlap, distributed_executor_backend="mp")) as llm:
        assert generate(llm, [[3]], params(8)) == [[answer([3], 7, 8)]]
    assert (simulation.folder / "ahead-0").read_text() == ["00000000", "", "22222210"][overlap]


def test_ranks_defer_sampling_until_its_biases_come_or_ctrl_c_does(simulation):
    no_repeats = tuple((token, token) for token in range(VOCAB_SIZE))
    request = Request(request_id="", prompt_ids=np.int32([3]), seed=1, bad_words=no_repeats)
    with LLM(**simulation.args(tensor_parallel_size=2)) as llm:
        engine, token_ids = llm.llm_engine._core, []
        for num_steps in range(4):
            engine.add(replace(request, max_tokens=40))
            for _ in range(num_steps + 1):
                engine.step()
            interrupt = patch(
                "ferrule.scheduling.engine.update_logit_masks", side_effect=KeyboardInterrupt
            )
            with interrupt, pytest.raises(KeyboardInterrupt):
                engine.step()
        engine.add(replace(request, max_tokens=40))
        while engine.has_unfinished:
            token_ids += [token for update in engine.step() for token in update.token_ids]
    assert token_ids == expected_tokens(request, 0, 41)
    assert not (simulation.folder / "ahead-0").exists(), "no step went the usual way"


@pytest.mark.parametrize("size", ["tensor_parallel_size", "data_parallel_size"])
def test_ctrl_c_at_any_moment_leaves_the_processes_in_step(simulation, size):
    with LLM(**simulation.args(**{size: 2})) as llm:

        def interrupted(delay):
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
            while True:
                generate(llm, PROMPTS, params(100))

        for attempt in range(12):
            with pytest.raises(KeyboardInterrupt):
                interrupted(0.02 + 0.003 * attempt)
            assert_answers_rightly(llm)


def test_a_fork_can_neither_use_nor_end_the_ranks(simulation):
    with LLM(**simulation.args(distributed_executor_backend="mp")) as llm:
        if not (pid := os.fork()):
            try:
                generate(llm, PROMPTS, params())
            except RuntimeError as error:
                llm.close()
                os._exit("belongs to the process that made it" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        assert_answers_rightly(llm)


def test_bad_arguments_are_refused(simulation):
    with pytest.raises(ValueError, match=r"'uni' runs one rank, .* is 2"):
        LLM(**simulation.args(tensor_parallel_size=2, distributed_executor_backend="uni"))
    with pytest.raises(ValueError, match=r"need 1000000 processes, .* holds at most \d+"):
        ParallelSizes(tensor_size=1000, num_replicas=1000).check_fits_here()
    with pytest.raises(ValueError, match="only JSON data"):
        LLM(**simulation.args(tensor_parallel_size=2, hf_overrides={"a": object()}))


def test_one_ranks_start_up_error_arrives_while_the_others_still_load(simulation):
    simulation.order("hold-load-0", "fail-load-1")
    with pytest.raises(MemoryError) as caught:
        LLM(**simulation.args(tensor_parallel_size=2))
    assert str(caught.value) == "the device is full"
    assert "rank 1" in caught.value.__notes__[-1]


def test_ranks_that_cannot_reach_each_other_time_out_once_all_have_come(simulation, monkeypatch):
    supervisors, watch = [], Supervisor._watch
    monkeypatch.setattr(Supervisor, "_watch", lambda self: supervisors.append(self) or watch(self))
    simulation.order("hold-download-0", "hold-join-1")
    arguments = simulation.args(tensor_parallel_size=2, distributed_timeout_seconds=1)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(LLM, **arguments)
        try:
            wait_for(lambda: len(simulation.records()) == 2)
            wait_for(lambda: supervisors[0]._phases == [Phase.BEFORE, Phase.JOINING])
            assert supervisors[0]._seconds_joining == 0
        finally:
            simulation.lift("hold-download-0")
            supervisors[0]._seconds_joining = supervisor._LEAST_WAIT_SECONDS - 1
        with pytest.raises(RuntimeError, match=r"rank 1 \S+ \S+ could not join .* firewall"):
            loading.result()


def test_ranks_wait_in_warm_up_for_as_long_as_one_still_loads(simulation, monkeypatch):
    supervisors, watch = [], Supervisor._watch
    monkeypatch.setattr(Supervisor, "_watch", lambda self: supervisors.append(self) or watch(self))
    for name in ("wait-warm-0", "wait-load-1", "wait-warm-1"):
        os.mkfifo(simulation.folder / name)
    arguments = simulation.args(tensor_parallel_size=2, distributed_timeout_seconds=1)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(LLM, **arguments)
        try:
            wait_for(lambda: len(simulation.records()) == 2 and supervisors[0]._stalls[0])
            time.sleep(1)
            assert supervisors[0]._seconds_stalled == 0
            (simulation.folder / "wait-load-1").write_text("")
            wait_for(lambda: supervisors[0]._seconds_stalled > 0)
            monkeypatch.setattr(supervisor, "_LEAST_WAIT_SECONDS", 0)
            with pytest.raises(RuntimeError, match=r"still .* rank 0 .* and rank 1 \S+ \S+ in "):
                loading.result(30)
        finally:
            supervisors[0].stop("the test is over")


def test_several_workers_are_refused_off_linux_and_one_is_not(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    ParallelSizes().check_fits_here()
    with pytest.raises(ValueError, match="data_parallel_size=2 need Linux, and this is darwin"):
        ParallelSizes(num_replicas=2).check_fits_here()


def test_a_rank_killed_while_loading_is_named(simulation, record_property):
    simulation.order("hold-load-0", "hold-load-1")
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(LLM, **simulation.args(tensor_parallel_size=2))
        wait_for(lambda: len(simulation.records()) == 2)
        with in_time(record_property, "A rank killed while loading"):
            simulation.workers()[1].kill()
            with pytest.raises(RuntimeError, match=r"^rank 1 .* killed .* while the model loaded"):
                loading.result()


def test_neither_a_ranks_fork_nor_a_rank_that_will_not_end_delays_the_error(
    simulation, monkeypatch, record_property
):
    may_end, stop = threading.Event(), LocalWorkerGroup.stop
    monkeypatch.setattr(LocalWorkerGroup, "stop", lambda group: may_end.wait(60) and stop(group))
    simulation.order("fork-load-1")
    with LLM(**simulation.args(tensor_parallel_size=2, distributed_timeout_seconds=20)) as llm:
        try:
            simulation.order("hold-step-0")
            with in_time(record_property, "A rank killed, and another that will not end"):
                simulation.workers()[1].kill()
                with pytest.raises(RuntimeError, match=r"^rank 1 .* was killed"):
                    generate(llm, PROMPTS, params())
        finally:
            may_end.set()
            simulation.lift("fork-load-1")
    wait_for(lambda: "ferrule-supervisor" not in [each.name for each in threading.enumerate()])


def test_a_rank_killed_while_idle_takes_the_others_along_and_every_call_says_so(simulation):
    with LLM(**simulation.args(tensor_parallel_size=2)) as llm:
        workers = simulation.workers()
        workers[1].kill()
        wait_until_gone(workers)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=rf"^rank 1 \(process {workers[1].pid}\) was"):
                generate(llm, PROMPTS, params())


def test_an_error_in_a_step_names_its_rank(simulation):
    with LLM(**simulation.args(pipeline_parallel_size=2)) as llm:
        simulation.order("fail-step-0", "hold-step-1")
        with pytest.raises(RuntimeError, match=r"^rank 0 .* \(MemoryError: the device is full\)"):
            generate(llm, PROMPTS, params())


@pytest.mark.parametrize(
    ("is_stopped", "message"), [(True, r"rank 1 \S+ \d+\) stopped responding"), (False, "stuck")]
)
def test_a_step_that_never_ends_times_out(simulation, is_stopped, message):
    with LLM(**simulation.args(tensor_parallel_size=2, distributed_timeout_seconds=3)) as llm:
        simulation.order("hold-step-0")
        if is_stopped:
            simulation.workers()[1].suspend()
        with pytest.raises(RuntimeError, match=message) as caught:
            generate(llm, PROMPTS, params())
    assert "distributed_timeout_seconds=3" in str(caught.value)


def test_a_server_turns_unhealthy_when_a_rank_dies_while_it_is_idle(
    simulation, server_env, record_property
):
    with serve(*simulation.flags(tensor_parallel_size=2), env=server_env) as server:
        assert server.get("/health").status == 200
        children = server.children()
        with in_time(record_property, "A rank killed in an idle server"):
            simulation.workers()[1].kill()
            wait_for(lambda: server.get("/health").status == 503)
            reply = server.post("/v1/completions", {"model": server.model, "prompt": [1]})
            assert (reply.status, "rank 1" in reply.text) == (503, True)
            wait_until_gone(children)


def test_no_child_outlives_a_killed_server_and_it_starts_again(
    simulation, server_env, record_property
):
    flags = simulation.flags(tensor_parallel_size=2)
    simulation.order("freeze-load-1", "slow-step")
    with launch(*flags, env=server_env) as server:
        wait_for(lambda: len(simulation.records()) == 2, 60)
        wait_for((simulation.folder / "frozen").exists)
        children = server.children()
        with in_time(record_property, "The parent killed while loading"):
            server.process.kill()
            wait_until_gone(children)

    simulation.lift("freeze-load-1")
    with serve(*flags, env=server_env) as server, open_stream(server, [1], 500):
        children = server.children()
        with in_time(record_property, "The parent killed while streaming"):
            server.process.kill()
            wait_until_gone(children)
