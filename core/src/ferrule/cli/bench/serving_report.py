"""A server's figures, as data and as tables."""

import statistics
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ..table import format_table
from .workloads import Workload

if TYPE_CHECKING:
    from .traffic import Run, Visit

_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_LATENCIES = {
    "first_token": "Time to first token",
    "gap": "Gap between chunks",
    "per_output_token": "Time per later token",
    "end_to_end": "End to end",
    "wait_to_send": "Wait before sending",
}
_MAX_ERRORS_SHOWN = 5
_BUSY_CLIENT_SHARE = 0.8


def summarise(workload: Workload, runs: "list[Run]") -> dict[str, Any]:
    """Rates are the runs' median and latencies are pooled. Both leave failed requests out."""
    visits = [visit for run in runs for visit in run.visits]
    good = [visit for visit in visits if visit.error is None]
    each_run = [_summarise_run(workload, run) for run in runs]
    gaps = np.concatenate([np.empty(0), *(visit.stream.gap_seconds for visit in good)])
    latencies: dict[str, Any] = {
        "first_token": [min(visit.stream.first_at.values()) - visit.sent_at for visit in good],
        "gap": gaps,
        "per_output_token": [each for each in map(_per_output_token, good) if each is not None],
        "end_to_end": [visit.ended_at - visit.sent_at for visit in good],
        "wait_to_send": [max(visit.sent_at - visit.due_at, 0.0) for visit in good],
    }
    return {
        "workload": workload.name,
        "requests": len(visits),
        "failed": len(visits) - len(good),
        "errors": dict(Counter(v.error for v in visits if v.error is not None).most_common()),
        "wrong_length": sum(v.stream.num_output_tokens != v.num_wanted_tokens for v in good),
        "tokens_per_second": statistics.median(r["tokens"] / r["seconds"] for r in each_run),
        "requests_per_second": statistics.median(r["completed"] / r["seconds"] for r in each_run),
        "output_tokens": sum(run["output_tokens"] for run in each_run),
        "chunks": len(gaps) + sum(len(visit.stream.first_at) for visit in good),
        "latency_seconds": {name: _spread(values) for name, values in latencies.items()},
        "runs": each_run,
    }


def _summarise_run(workload: Workload, run: "Run") -> dict[str, Any]:
    streams = [visit.stream for visit in run.visits if visit.error is None]
    num_prompt_tokens = sum(stream.num_prompt_tokens for stream in streams)
    num_output_tokens = sum(stream.num_output_tokens for stream in streams)
    return {
        "seconds": run.seconds,
        "completed": len(streams),
        "tokens": num_prompt_tokens if workload.counts_prompts else num_output_tokens,
        "prompt_tokens": num_prompt_tokens,
        "output_tokens": num_output_tokens,
        "client_cpu_seconds": run.client_cpu_seconds,
    }


def _per_output_token(visit: "Visit") -> float | None:
    stream = visit.stream
    num_later_tokens = stream.num_output_tokens - len(stream.first_at)
    if num_later_tokens <= 0:
        return None
    return sum(stream.last_at[i] - first for i, first in stream.first_at.items()) / num_later_tokens


def _spread(values: Any) -> dict[str, float] | None:
    if not len(values):
        return None
    points = np.percentile(values, list(_PERCENTILES.values())).tolist()
    return {"mean": float(np.mean(values)), **dict(zip(_PERCENTILES, points, strict=True))}


def format_report(report: dict[str, Any]) -> str:
    rate, cap = report["request_rate"], report["max_concurrency"]
    title = f"{report['model']} at {report['url']}; "
    kind = "Poisson" if report["burstiness"] == 1 else f"gamma({report['burstiness']:g})"
    title += f"{kind} arrivals, {rate:g} a second" if rate else "all requests arrive at once"
    title += f", at most {cap} open" if cap else ""
    results = report["results"]
    header = ["Workload", "Runs", "Requests", "Failed", "Seconds", "Requests/s", "Tokens/s"]
    rows = [_throughput_row(result) for result in results]
    parts = [title, format_table([*header, "Tokens/chunk", "Client CPU"], rows, str.rjust)]
    parts += [_latency_table(result) for result in results if result["chunks"]]
    parts += ["\n".join(line for result in results for line in _warnings(result))]
    return "\n\n".join(filter(None, parts))


def _throughput_row(result: dict[str, Any]) -> list[str]:
    return [
        result["workload"],
        *(f"{count:,}" for count in (len(result["runs"]), result["requests"], result["failed"])),
        f"{statistics.median(run['seconds'] for run in result['runs']):.3f}",
        f"{result['requests_per_second']:,.2f}",
        f"{result['tokens_per_second']:,.1f}",
        f"{result['output_tokens'] / result['chunks']:.2f}" if result["chunks"] else "-",
        f"{_client_share(result):.0%}",
    ]


def _latency_table(result: dict[str, Any]) -> str:
    rows = [
        [_LATENCIES[name], *(f"{1000 * seconds:,.2f}" for seconds in spread.values())]
        for name, spread in result["latency_seconds"].items()
        if spread
    ]
    return format_table([f"{result['workload']}, in ms", "mean", *_PERCENTILES], rows, str.rjust)


def _warnings(result: dict[str, Any]) -> list[str]:
    name, errors, lines = result["workload"], list(result["errors"].items()), []
    if errors:
        lines.append(f"{name}: {result['failed']} of {result['requests']} requests FAILED")
        lines += [f"{count:>7}  {message}" for message, count in errors[:_MAX_ERRORS_SHOWN]]
        if num_others := sum(count for _, count in errors[_MAX_ERRORS_SHOWN:]):
            lines.append(f"{num_others:>7}  other errors; --json lists them all")
    if result["wrong_length"]:
        lines.append(
            f"{name}: {result['wrong_length']} replies had another length than was asked for, "
            "so this is not the offline work; the server may lack ignore_eos"
        )
    if _client_share(result) > _BUSY_CLIENT_SHARE:
        lines.append(f"{name}: the client was nearly always busy, and may have been the limit")
    return lines


def _client_share(result: dict[str, Any]) -> float:
    runs = result["runs"]
    return sum(run["client_cpu_seconds"] for run in runs) / sum(run["seconds"] for run in runs)
