"""Ferrule, and vLLM where it is installed, on the same workloads, against an H100's limit.

    python benchmarks/gpu/compare.py llama-3.1-8b single,batch32,mixed,prefill,best_of

Each engine runs in a process of its own, with its default settings and random weights.
"""

import argparse
import importlib
import importlib.util
import itertools
import json
import multiprocessing
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from platformdirs import user_cache_path
from vllm_options import vllm_options

from ferrule.cli.bench.shapes import ALL_SHAPES, write_shape
from ferrule.cli.bench.workloads import OFFLINE_WORKLOADS, Timed, Workload

WORKLOADS = OFFLINE_WORKLOADS | {"long": Workload("long", 4, (12_000, 30_000), 256, top_p=0.9)}
WORKLOADS |= {f"rows{n}": Workload(f"rows{n}", n, 8, 128) for n in (1, 4, 16, 64, 256)}
WORKLOADS["rows4096"] = Workload("rows4096", 1, 4096, 1)
LONG_RUN_SECONDS = 2


class StepClock:
    """Times each of Ferrule's steps on the device, from its upload to its download."""

    def __init__(self):
        import torch

        from ferrule.worker.worker import Worker
        from ferrule_cuda._gpu.transfers import PinnedTransfers

        self._steps = []
        upload, execute = PinnedTransfers.upload, Worker.execute

        def now():
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event

        def timed_upload(transfers, arrays):
            self._began = now()
            return upload(transfers, arrays)

        def timed_execute(worker, step):
            wait = execute(worker, step)
            self._steps.append((step.layout.bucket.num_tokens, self._began, now()))
            self.worker = worker
            return wait

        PinnedTransfers.upload, Worker.execute = timed_upload, timed_execute

    def take(self):
        """The seconds of each step since the last call, by its padded number of tokens."""
        seconds = defaultdict(list)
        for num_tokens, began, ended in self._steps:
            ended.synchronize()
            seconds[num_tokens].append(began.elapsed_time(ended) / 1e3)
        self._steps.clear()
        return seconds


class ExpertTally:
    """Counts the experts that decode steps read: random weights need not pick them evenly."""

    def __init__(self):
        import torch

        from ferrule.worker.worker import Worker
        from ferrule_cuda._gpu import fused
        from ferrule_cuda._gpu.graphs import CapturedGraphs

        self._samples, counts, latest, steps = [], {}, [], itertools.count()
        route, compile, execute = fused.route, CapturedGraphs.compile, Worker.execute

        def kept_route(*args):
            routes = route(*args)
            if torch.cuda.is_current_stream_capturing():
                latest.append(routes.counts)
            return routes

        def noted_compile(graphs, step, bucket, example):
            latest.clear()
            program = compile(graphs, step, bucket, example)
            counts[bucket] = list(latest)
            return program

        def sampled_execute(worker, step):
            wait, bucket = execute(worker, step), step.layout.bucket
            if bucket.max_query_len == 1 and counts.get(bucket) and next(steps) % 16 == 0:
                self._samples.append(torch.stack(counts[bucket]))
            return wait

        fused.route, CapturedGraphs.compile = kept_route, noted_compile
        Worker.execute = sampled_execute

    def take(self):
        """The mean for a layer since the last call, or None."""
        means = [each.count_nonzero().item() / len(each) for each in self._samples]
        self._samples.clear()
        return statistics.mean(means) if means else None


def measure(engine, names, options, began):
    library = importlib.import_module(engine)
    tally = ExpertTally() if engine == "ferrule" else None
    llm = library.LLM(skip_tokenizer_init=True, **options)

    def run(workload, jobs):
        settings = {"n": workload.n, "temperature": workload.temperature, "top_p": workload.top_p}
        settings["logprobs"] = workload.logprobs
        params = [
            library.SamplingParams(max_tokens=job.max_tokens, ignore_eos=True, **settings)
            for job in jobs
        ]
        prompts = [{"prompt_token_ids": job.prompt_ids} for job in jobs]
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        num_made = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
        assert num_made == workload.num_generated(jobs)
        return Timed(seconds, [list(output.outputs[0].token_ids) for output in outputs])

    first = Workload("first", 1, 3, 1)
    run(first, first.jobs(0))
    results = {"first_token_seconds": time.time() - began}
    run(WORKLOADS["batch32"], WORKLOADS["batch32"].jobs(99))
    clock = StepClock() if engine == "ferrule" else None
    if tally:
        tally.take()
    for name in names:
        workload, times = WORKLOADS[name], []
        while len(times) < 3 and max(times, default=0) < LONG_RUN_SECONDS:
            times.append(workload.run(jobs := workload.jobs(len(times)), partial(run, workload)))
        results[name] = {
            "tokens_per_second": workload.num_counted(jobs) / statistics.median(times),
            "seconds": times,
        }
        if clock:
            steps = clock.take()
            results[name]["experts_read"] = tally.take()
            results[name]["idle"] = 1 - sum(map(sum, steps.values())) / sum(times)
            results[name]["steps"] = {
                size: {"count": len(each), "mean_seconds": statistics.mean(each)}
                for size, each in sorted(steps.items())
            }
    if clock:
        assert clock.worker.num_late_compilations() == 0
    return results


def print_table(options, names, results):
    from limits import Limits  # imports torch, which an engine's start is to pay for itself

    limits = Limits(**options)
    for engine, measured in results.items():
        print(f"{engine}: first token {measured['first_token_seconds']:.1f} s after start")
    columns = ["Ferrule", "Limit", "Share", "Idle"] + ["vLLM", "Ratio"] * ("vllm" in results)
    print(f"{'Workload':10}", *(f"{column:>10}" for column in columns))
    for name in names:
        ours = results["ferrule"][name]
        rate, num_read = ours["tokens_per_second"], ours["experts_read"]
        limit = limits.tokens_per_second(WORKLOADS[name], num_read)
        cells = [f"{rate:,.1f}", f"{limit:,.0f}", f"{rate / limit:.0%}", f"{ours['idle']:.1%}"]
        if "vllm" in results:
            theirs = results["vllm"][name]["tokens_per_second"]
            cells += [f"{theirs:,.1f}", f"{rate / theirs:.2f}"]
        note = f"({num_read:.1f} experts read in a layer)" if num_read else ""
        print(f"{name:10}", *(f"{cell:>10}" for cell in cells), note)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=ALL_SHAPES)
    parser.add_argument("workloads", help=f"comma-separated, from {', '.join(WORKLOADS)}")
    parser.add_argument("--options", type=json.loads, default={}, help="LLM arguments, as JSON")
    parser.add_argument("--json", type=Path, help="write every figure here, each step's too")
    args = parser.parse_args()
    names = args.workloads.split(",")
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"no workload is called {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    folder = user_cache_path("ferrule") / "shapes" / args.shape  # vLLM keys its caches by it
    folder.mkdir(parents=True, exist_ok=True)
    is_long = bool({"long", "sessions"} & set(names))
    options, results = write_shape(args.shape, folder, is_long=is_long) | args.options, {}
    for engine in filter(importlib.util.find_spec, ("ferrule", "vllm")):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            own = vllm_options(args.shape, folder) if engine == "vllm" else {}
            job = process.submit(measure, engine, names, own | options, time.time())
            results[engine] = job.result()
            if args.json:  # after each engine, so that a peer's failure loses nothing
                report = {"shape": args.shape, "options": options} | results
                args.json.write_text(json.dumps(report) + "\n")
    print(args.shape, json.dumps(args.options))
    print_table(options, names, results)


if __name__ == "__main__":
    main()
