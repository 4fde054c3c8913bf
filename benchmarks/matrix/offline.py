"""Timing an engine that has vLLM's Python API, in a process of its own."""

import base64
import importlib
import io
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from os import getpid

import numpy as np
import psutil
from PIL import Image

from benchmarks.processes import StageError, end
from ferrule.cli.bench.workloads import Timed, Workload

from .cells import SAMPLING, VISION_MODEL

_LONG_RUN_SECONDS, _MOST_RUNS = 2, 3
_IMAGE_SHAPE = (600, 800, 3)


def tokens_per_second(workload, run):
    """The median of a few runs, or one if it is long. `run` gives the seconds that jobs took."""
    seconds = []
    while len(seconds) < _MOST_RUNS and max(seconds, default=0) < _LONG_RUN_SECONDS:
        seconds.append(run(jobs := workload.jobs(time.time_ns())))  # of which none is cached
    return workload.num_counted(jobs) / statistics.median(seconds)


@contextmanager
def in_a_process():
    """Gives a way to call functions there. The process and its children end with the block."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process = psutil.Process(pool.submit(getpid).result())
    try:
        yield lambda *call: pool.submit(*call).result()
    finally:
        with suppress(psutil.NoSuchProcess):
            end(process, sys.stderr)
        pool.shutdown()


@contextmanager
def library(name, model, **options):
    """Gives a function from a cell to its figures."""
    with in_a_process() as call:
        call(_start, name, model.options_for(name) | options, model.adapters)
        yield partial(call, _time)


class Engine:
    def __init__(self, name, options, adapters):
        self._library = importlib.import_module(name)
        self._llm = self._library.LLM(**options)
        request = importlib.import_module(f"{name}.lora.request").LoRARequest
        self._adapters = [request(path.name, n + 1, str(path)) for n, path in enumerate(adapters)]

    def time(self, cell):
        workload = cell.workload
        warm_up = Workload("warm-up", workload.num_prompts, 16, 4)
        self._generate(cell, warm_up, warm_up.jobs(0))
        run = partial(workload.run, generate=partial(self._generate, cell, workload))
        return {"tokens/s": tokens_per_second(workload, run)}

    def _generate(self, cell, workload, jobs):
        keys = "n", "temperature", "top_p", "logprobs"
        settings = {key: getattr(workload, key) for key in keys} | SAMPLING.get(cell.feature, {})
        if constraint := settings.get("structured_outputs"):
            kind = importlib.import_module(f"{self._library.__name__}.sampling_params")
            settings["structured_outputs"] = kind.StructuredOutputsParams(**constraint)
        new_params = partial(self._library.SamplingParams, ignore_eos=not constraint, **settings)
        params = [new_params(max_tokens=job.max_tokens) for job in jobs]
        adapters = (self._adapters * len(jobs))[: len(jobs)] or None
        if cell.setup.model == VISION_MODEL:
            ask = partial(self._llm.chat, list(map(_question, jobs)))
        else:
            ask = partial(self._llm.generate, [{"prompt_token_ids": j.prompt_ids} for j in jobs])

        began = time.perf_counter()
        outputs = ask(params, lora_request=adapters, use_tqdm=False)
        seconds = time.perf_counter() - began
        num_made = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
        if num_made != workload.num_generated(jobs):
            raise StageError(f"it made {num_made} tokens of {workload.num_generated(jobs)}")
        return Timed(seconds, [list(output.outputs[0].token_ids) for output in outputs])


def _question(job):
    """About a picture of noise that no other job has."""
    pixels = np.random.default_rng(job.prompt_ids).integers(256, size=_IMAGE_SHAPE, dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    text = {"type": "text", "text": " what" * len(job.prompt_ids)}
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]


def _start(*args):
    global _engine
    _engine = Engine(*args)


def _time(cell):
    return _engine.time(cell)
