"""Timing a server of OpenAI's completions, with streaming clients."""

import json
import math
import sys
import time
from contextlib import contextmanager

import uvloop

from benchmarks.processes import StageError, free_port, running, wait_until_healthy
from ferrule.cli.bench.serving_report import summarise
from ferrule.cli.bench.traffic import Traffic
from ferrule.cli.bench.workloads import Timed, Workload
from ferrule.cli.endpoint import Endpoint

from .cells import SAMPLING

_TIMEOUT_SECONDS = 600
_MAIN_MODULES = {"ferrule": "ferrule", "vllm": "vllm.entrypoints.cli.main"}


def library(name, model, **options):
    """`ferrule serve` or `vllm serve`."""
    options = model.options_for(name) | options
    words = [sys.executable, "-m", _MAIN_MODULES[name], "serve", options.pop("model")]
    for key, value in options.items():
        text = value if isinstance(value, str) else json.dumps(value)
        words.append(f"--{key}" if value is True else f"--{key}={text}")
    return server(words, model, lambda settings: settings)


@contextmanager
def server(words, model, translate):
    """Gives a function from a cell to its figures. `translate` gets a request's settings."""
    port = free_port()
    with running(sys.stderr, *words, "--host", "127.0.0.1", "--port", port) as process:
        wait_until_healthy(process, port, _TIMEOUT_SECONDS)
        url = f"http://127.0.0.1:{port}"
        yield lambda cell: _time(url, cell, model, translate(SAMPLING.get(cell.feature, {})))


def _time(url, cell, model, settings):
    """A later turn leaves out the replies, as their ids are not sent."""
    workload, results = cell.workload, []
    if cell.feature == "grammar":
        settings = settings | {"ignore_eos": None}

    def generate(jobs):
        run = uvloop.run(_send(url, settings, model.request_rate(cell), workload, jobs))
        results.append(result := summarise(workload, [run]))
        if result["failed"] or result["wrong_length"]:
            raise StageError(next(iter(result["errors"]), "replies had the wrong length"))
        return Timed(run.seconds, [[]] * len(jobs))

    warm_up = Workload("warm-up", workload.num_prompts, 16, 4)
    uvloop.run(_send(url, settings, math.inf, warm_up, warm_up.jobs(0)))
    seconds = workload.run(jobs := workload.jobs(time.time_ns()), generate)
    if cell.load > 1:
        return {"tokens/s": workload.num_counted(jobs) / seconds}
    latencies = results[-1]["latency_seconds"]  # both servers keep up, so their rates say nothing
    return {
        "first token, ms": 1000 * latencies["first_token"]["p50"],
        "p99 gap, ms": 1000 * latencies["gap"]["p99"],
    }


async def _send(url, settings, request_rate, workload, jobs):
    endpoint = Endpoint(url, None, _TIMEOUT_SECONDS)
    name = (await endpoint.model_card())["id"]
    return await Traffic(endpoint, name, request_rate, extra_body=settings).run(workload, jobs)
