"""Time offline generation. A figure is counted tokens over one `generate` call's wall time."""

import argparse
import functools
import logging
import platform
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from ferrule import __version__
from ferrule.api.engine_args import DEFAULT_MODEL, EngineArgs, model_source
from ferrule.api.llm import LLM
from ferrule.api.sampling_params import SamplingParams
from ferrule.api.speculation import NO_DRAFTS
from ferrule.worker.discovery import discover

from ..flags import add_engine_flags, given_engine_options
from ..table import format_table
from .contenders import Contender, Transformers, time_ferrule
from .plan import Plan, add_plan_flags
from .shapes import ALL_SHAPES, write_shape
from .workloads import OFFLINE_WORKLOADS, Workload

logger = logging.getLogger(__name__)

_WARM_UP_REPEAT = 99


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", choices=ALL_SHAPES, help="random weights of this shape, in place of --model")
    add_plan_flags(parser, default_workload="cpu_single", known=OFFLINE_WORKLOADS)
    add(
        "--compare", choices=["transformers"], help="time this too, run for run, and give the ratio"
    )
    add("--compare-dtype", choices=["bfloat16", "float16", "float32"], help="default: Ferrule's")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    plan = Plan.from_flags(args, OFFLINE_WORKLOADS)
    if args.shape and "model" in args:
        raise ValueError("--shape and --model both name the model; pass one of them")

    given = given_engine_options(args)
    if args.compare and model_source(EngineArgs(**given)).gguf:
        raise ValueError("--compare transformers cannot run a GGUF model; leave it out")
    options = {"model": DEFAULT_MODEL, "skip_tokenizer_init": True, "speculative_config": NO_DRAFTS}
    with tempfile.TemporaryDirectory(prefix="ferrule-shape-") as folder:
        if args.shape:
            is_long = any(workload.num_turns > 1 for workload in plan.workloads)
            options |= write_shape(args.shape, Path(folder), is_long=is_long)
        report = {
            "model": args.shape or given.get("model", DEFAULT_MODEL),
            "engine_args": {name: value for name, value in given.items() if name != "hf_token"},
            **_measure(args, plan, options | given),
        }
    plan.save(report)
    print(_format(report, args.compare))
    return 0


def _measure(args: argparse.Namespace, plan: Plan, options: dict[str, Any]) -> dict[str, Any]:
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

        report["warm_up"] = plan.warm_up_name
        if warm_up := plan.warm_up:
            logger.info("Warming up with %s", warm_up.name)
            for contender in contenders.values():
                contender(warm_up, warm_up.jobs(_WARM_UP_REPEAT))
        results = []
        for workload in plan.workloads:
            llm.reset_prefix_cache()  # in case a workload is named twice
            results.append(_time(workload, contenders, plan))
    return report | {"results": results}


def _time(workload: Workload, contenders: dict[str, Contender], plan: Plan) -> dict[str, Any]:
    """The contenders take turns, so that a machine's changing load falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    while plan.needs_another_run(times["ferrule"]):
        jobs = workload.jobs(len(times["ferrule"]))
        for name, contender in contenders.items():
            times[name].append(workload.run(jobs, functools.partial(contender, workload)))
            logger.info("%s on %s: %.3f s", workload.name, name, times[name][-1])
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
