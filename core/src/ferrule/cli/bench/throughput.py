"""Time offline generation. A figure is counted tokens over one `generate` call's wall time."""

import argparse
import functools
import json
import logging
import os
import platform
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from ferrule import __version__
from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.api.llm import LLM
from ferrule.api.sampling_params import SamplingParams
from ferrule.text import checks
from ferrule.worker.discovery import discover

from ..flags import add_engine_flags, given_engine_options
from ..table import format_table
from .contenders import Contender, Transformers, time_ferrule
from .shapes import SHAPES
from .workloads import WORKLOADS, Workload

logger = logging.getLogger(__name__)

_LONG_RUN_SECONDS = 6
_WARM_UP_REPEAT = 99
_SHAPE_MAX_LEN = 8192


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", choices=SHAPES, help="random weights of this shape, in place of --model")
    add(
        "--workloads",
        "--workload",
        metavar="A,B",
        default="cpu_single",
        help=f"from {', '.join(WORKLOADS)} (default: %(default)s)",
    )
    add(
        "--repeats",
        type=int,
        metavar="N",
        help=f"timed runs of each (default: 3, or 1 if it lasts {_LONG_RUN_SECONDS} s)",
    )
    add(
        "--warm-up",
        choices=[*WORKLOADS, "none"],
        metavar="WORKLOAD",
        help="run first and not timed, or none (default: batch32; cpu_single for cpu_ workloads)",
    )
    add(
        "--compare", choices=["transformers"], help="time this too, run for run, and give the ratio"
    )
    add("--compare-dtype", choices=["bfloat16", "float16", "float32"], help="default: Ferrule's")
    add("--json", "--output-json", type=Path, metavar="FILE", help="write the results here too")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    names = [checks.choice("a workload", name, WORKLOADS) for name in args.workloads.split(",")]
    if args.repeats is not None:
        checks.integer("--repeats", args.repeats, 1)
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        raise ValueError(f"--json {args.json} cannot be written; name a file in a writable folder")
    if args.shape and "model" in args:
        raise ValueError("--shape and --model both name the model; pass one of them")

    given = given_engine_options(args)
    options = {"model": DEFAULT_MODEL, "skip_tokenizer_init": True}
    with tempfile.TemporaryDirectory(prefix="ferrule-shape-") as folder:
        if args.shape:
            config = SHAPES[args.shape]
            Path(folder, "config.json").write_text(json.dumps(config))
            max_len = min(config["max_position_embeddings"], _SHAPE_MAX_LEN)
            options |= {"model": folder, "load_format": "dummy", "max_model_len": max_len}
        report = {
            "model": args.shape or given.get("model", DEFAULT_MODEL),
            "engine_args": {name: value for name, value in given.items() if name != "hf_token"},
            **_measure(args, names, options | given),
        }
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    print(_format(report, args.compare))
    return 0


def _measure(args: argparse.Namespace, names: list[str], options: dict[str, Any]) -> dict[str, Any]:
    with LLM(**options) as llm:
        llm.generate([5, 6, 7], SamplingParams(max_tokens=1), use_tqdm=False)
        engine = llm.llm_engine
        report: dict[str, Any] = {
            "first_token_seconds": time.time() - psutil.Process().create_time(),
            "device": engine.device,
            "hardware": next(each.reason for each in discover() if each.name == engine.device),
            "dtype": engine.dtype,
            "platform": platform.platform(),
            "versions": {"ferrule": __version__, "torch": version("torch")},
        }
        contenders: dict[str, Contender] = {"ferrule": functools.partial(time_ferrule, llm)}
        if args.compare:
            dtype = args.compare_dtype or engine.dtype
            contenders[args.compare] = peer = Transformers(options, dtype)
            report["versions"][args.compare] = version(args.compare)
            report["compare"] = {"name": args.compare, "device": peer.device, "dtype": dtype}

        is_small = all(name.startswith("cpu_") for name in names)
        report["warm_up"] = args.warm_up or ("cpu_single" if is_small else "batch32")
        if warm_up := WORKLOADS.get(report["warm_up"]):
            logger.info("Warming up with %s", warm_up.name)
            for contender in contenders.values():
                contender(warm_up, warm_up.jobs(_WARM_UP_REPEAT))
        results = []
        for name in names:
            llm.reset_prefix_cache()  # in case a workload is named twice
            results.append(_time(WORKLOADS[name], contenders, args.repeats))
    return report | {"results": results}


def _time(
    workload: Workload, contenders: dict[str, Contender], num_repeats: int | None
) -> dict[str, Any]:
    """The contenders take turns, so that a machine's changing load falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(num_repeats or 3):
        jobs = workload.jobs(repeat)
        for name, contender in contenders.items():
            times[name].append(contender(workload, jobs))
            logger.info("%s on %s: %.3f s", workload.name, name, times[name][-1])
        if not num_repeats and times["ferrule"][0] >= _LONG_RUN_SECONDS:
            break
    num_tokens = workload.num_counted(jobs)
    rates = {name: num_tokens / statistics.median(seconds) for name, seconds in times.items()}
    result: dict[str, Any] = {"workload": workload.name, "tokens": num_tokens}
    for name, rate in rates.items():
        result[name] = {"tokens_per_second": rate, "seconds": times[name]}
        if name != "ferrule":
            result["ratio"] = rates["ferrule"] / rate
    return result


def _format(report: dict[str, Any], peer: str | None) -> str:
    header = ["Workload", "Tokens", "Runs", "Seconds", "Tokens/s"]
    if peer:
        header += [f"{peer} ({report['compare']['device']}, {report['compare']['dtype']})", "Ratio"]
    rows = []
    for result in report["results"]:
        seconds, rate = result["ferrule"]["seconds"], result["ferrule"]["tokens_per_second"]
        row = [result["workload"], f"{result['tokens']:,}", str(len(seconds))]
        row += [f"{statistics.median(seconds):.3f}", f"{rate:,.1f}"]
        if peer:
            row += [f"{result[peer]['tokens_per_second']:,.1f}", f"{result['ratio']:.2f}"]
        rows.append(row)
    title = "{model} in {dtype} on {device} ({hardware}); first token {first_token_seconds:.1f} s"
    return f"{title.format(**report)} after start\n\n{format_table(header, rows, str.rjust)}"
