"""Ferrule beside llama.cpp: the same GGUF files, the same threads, and runs that take turns.

Usage: python benchmarks/cpu/compare.py LLAMA_CPP_BUILD FILE.gguf...

llama.cpp runs `llama-batched-bench`, which does no sampling, with whichever of flash attention on
or off and of several batch sizes is fastest on a shortened workload. A figure is a median.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from ferrule.api.speculation import NO_DRAFTS
from ferrule.cli.bench.workloads import WORKLOADS, Workload
from ferrule.cli.table import format_table
from ferrule_cpu import host

NAMES = ["cpu_single", "cpu_prefill", "cpu_batch32"]
BATCH_SIZES = (128, 512, 1024)
SURVEY_PROMPTS, SURVEY_TOKENS = 8, 16
WARM_UP = Workload("warm_up", 1, 16, 4, temperature=0.0)


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    model: Path
    num_threads: int

    def best_flags(self, workload: Workload) -> str:
        short = replace(
            workload,
            num_prompts=min(workload.num_prompts, SURVEY_PROMPTS),
            max_tokens=min(workload.max_tokens, SURVEY_TOKENS),
        )
        stretch = workload.max_tokens / min(workload.max_tokens, SURVEY_TOKENS)

        def estimate(flags: str) -> float:
            prompts, decoding = self.seconds(short, flags)
            return prompts + decoding * stretch

        sizes = sorted({min(size, short.num_prompts * workload.prompt_len) for size in BATCH_SIZES})
        choices = itertools.product(("on", "off"), sizes)
        return min((f"-fa {flash} -ub {size}" for flash, size in choices), key=estimate)

    def seconds(self, workload: Workload, flags: str) -> tuple[float, float]:
        """For the prompts, which give each sequence its first token, and for the other tokens."""
        options = {
            "-m": self.model,
            "-t": self.num_threads,
            "-tb": self.num_threads,
            "-c": workload.num_prompts * max(workload.prompt_len + workload.max_tokens, 256),
            "-npl": workload.num_prompts,
            "-npp": workload.prompt_len,
            "-ntg": workload.max_tokens - 1,
            "--output-format": "jsonl",
        }
        command = [self.program, *map(str, itertools.chain(*options.items())), *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise RuntimeError(f"{self.program} gave no result:\n{done.stderr[-2000:]}")
        fields = json.loads(lines[-1].replace("-nan", "NaN").replace("nan", "NaN"))
        return fields["t_pp"], fields["t_tg"]


def measure(peer: LlamaCpp, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Runs in a process of its own, so that the peak memory is this file's."""
    import ferrule.worker.worker
    import ferrule_cpu.backend  # noqa: F401
    from ferrule.cli.bench.contenders import time_ferrule

    imports_bytes, results = psutil.Process().memory_info().rss, []
    options = {"skip_tokenizer_init": True, "speculative_config": NO_DRAFTS}
    with ferrule.LLM(str(peer.model), device="cpu", **options) as llm:
        time_ferrule(llm, WARM_UP, WARM_UP.jobs(0))
        for workload in map(WORKLOADS.__getitem__, args.workloads):
            flags = args.llama_flags or peer.best_flags(workload)
            ours, theirs = [], []
            for repeat in range(args.runs):
                llm.reset_prefix_cache()
                ours.append(time_ferrule(llm, workload, workload.jobs(repeat)).seconds)
                theirs.append(sum(peer.seconds(workload, flags)))
                progress = f"{ours[-1]:.3f} s against {theirs[-1]:.3f} s"
                print(f"{peer.model.name} {workload.name}: {progress}", file=sys.stderr)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            results.append(
                {
                    "file": peer.model.name,
                    "file_bytes": peer.model.stat().st_size,
                    "workload": workload.name,
                    "tokens": workload.num_counted(workload.jobs(0)),
                    "ferrule_seconds": ours,
                    "llama_cpp_seconds": theirs,
                    "llama_cpp_flags": flags,
                    "peak_bytes": peak * (1 if sys.platform == "darwin" else 1024) - imports_bytes,
                }
            )
    return results


def row(result: dict[str, Any]) -> list[str]:
    ours, theirs = (
        result["tokens"] / statistics.median(result[f"{name}_seconds"])
        for name in ("ferrule", "llama_cpp")
    )
    rates = [f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}"]
    megabytes = [f"{result[name] / 1e6:,.0f}" for name in ("file_bytes", "peak_bytes")]
    return [result["file"], result["workload"], *rates, result["llama_cpp_flags"], *megabytes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("build", type=Path, help="the folder of a llama.cpp build")
    add("files", type=Path, nargs="+", help="GGUF files")
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--runs", type=int, default=3)
    add("--threads", type=int, default=host.num_threads())
    add("--llama-flags", help="skip the search, and use these: --llama-flags='-fa on -ub 512'")
    add("--json", type=Path, help="also write every run's seconds to this file")
    args = parser.parse_args()
    program = args.build / "bin/llama-batched-bench"
    for path in (program, *args.files):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if min(args.runs, args.threads) < 1:
        parser.error("--runs and --threads must be at least 1")

    os.environ["FERRULE_CPU_THREADS"] = str(args.threads)
    machine = f"{host.cpu_name()}, {args.threads} threads, {host.instruction_set()} kernels"
    results = []
    for model in args.files:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results += pool.submit(measure, LlamaCpp(program, model, args.threads), args).result()
        if args.json:
            args.json.write_text(json.dumps({"machine": machine, "results": results}, indent=2))
    header = ["File", "Workload", "Ferrule", "llama.cpp", "Ratio", "Flags", "File MB", "Peak MB"]
    print(f"Tokens a second on {machine}. Peak: Ferrule's memory so far, above its imports.\n")
    print(format_table(header, [row(result) for result in results], str.rjust))


if __name__ == "__main__":
    main()
