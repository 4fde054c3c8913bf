"""Time any OpenAI-compatible server with streaming clients, on the offline workloads."""

import argparse
import json
import logging
import math
import os
import resource
import secrets
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ferrule import __version__
from ferrule.text import checks

from .plan import Plan, add_plan_flags
from .serving_report import format_report, summarise
from .vllm_flags import DEFAULT_HOST, DEFAULT_PORT, add_vllm_flags, translate
from .workloads import Job, Workload

if TYPE_CHECKING:
    from .traffic import Run

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "FERRULE_API_KEY"
_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
_SIZES = {"num_prompts": "num_prompts", "input_len": "prompt_len", "output_len": "max_tokens"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--base-url",
        metavar="URL",
        help=f"the server, with or without /v1 (default: http://{DEFAULT_HOST}:{DEFAULT_PORT})",
    )
    add("--endpoint", choices=_ROUTES, help=f"the route (default: {_ROUTES[0]})")
    add("--api-key", metavar="KEY", help=f"sent as a bearer token (default: ${_KEY_VARIABLE})")
    add("--model", "-m", metavar="NAME", help="the served name (default: the server's first)")
    add(
        "--request-rate",
        type=float,
        default=math.inf,
        metavar="X",
        help="mean arrivals a second, in a Poisson process (default: inf, all at once)",
    )
    add(
        "--burstiness",
        type=float,
        default=1.0,
        metavar="X",
        help="below 1 arrivals come in bursts, and above it more evenly (default: 1)",
    )
    add("--max-concurrency", type=int, metavar="N", help="most requests open at once")
    add("--seed", type=int, default=0, metavar="N", help="seeds the times of arrival (default: 0)")
    add_plan_flags(parser, default_workload="mixed")
    for flags, text in (  # with the abbreviations that vLLM's guides use
        ("--num-warmups", "requests in the warm-up"),
        ("--num-prompts --num-prompt", "requests in a run (default: the workload's)"),
        ("--input-len --random-input-len --random-input", "tokens in each prompt"),
        ("--output-len --random-output-len --random-output", "tokens in each reply"),
        ("--random-prefix-len", "tokens that all prompts share, before their own"),
    ):
        add(*flags.split(), type=int, metavar="N", help=text)
    add(
        "--random-range-ratio",
        type=float,
        default=0.0,
        metavar="X",
        help="fixed lengths vary by up to this share, both ways (default: 0)",
    )
    add("--extra-body", metavar="JSON", default="{}", help="fields to add; null drops a field")
    add(
        "--timeout",
        type=float,
        default=600.0,
        metavar="SECONDS",
        help="a request fails after this long a silence (default: %(default)g)",
    )
    add_vllm_flags(parser)


def run(args: argparse.Namespace) -> int:
    import uvloop

    extra_body = translate(args) | _json_object("--extra-body", args.extra_body)
    plan = Plan.from_flags(args)
    checks.integer("--num-warmups", args.num_warmups or 0, 0, 10**7)
    checks.integer("--random-prefix-len", args.random_prefix_len or 0, 0, 10**7)
    checks.number("--random-range-ratio", args.random_range_ratio, 0, 0.999)
    checks.number("--burstiness", args.burstiness, 0.001, 1e6)
    for name in (*_SIZES, "max_concurrency"):
        if (value := getattr(args, name)) is not None:
            checks.integer(f"--{name.replace('_', '-')}", value, 1, 10**7)
    checks.number("--request-rate", args.request_rate, 0, math.inf, above=True)
    checks.number("--timeout", args.timeout, 0, 1e6, above=True)
    _allow_many_connections()
    report = uvloop.run(_measure(args, _sized(plan, args), extra_body))
    plan.save(report)
    print(format_report(report))
    return 1 if any(result["failed"] for result in report["results"]) else 0


def _given_sizes(args: argparse.Namespace) -> dict[str, Any]:
    names = _SIZES | {"random_prefix_len": "prefix_len"}
    return {field: size for name, field in names.items() if (size := getattr(args, name))}


def _sized(plan: Plan, args: argparse.Namespace) -> Plan:
    """With the sizes that flags give, and unless one is named, a warm-up no larger than the run."""

    def varied(size: int | tuple[int, int]) -> int | tuple[int, int]:
        if not (ratio := args.random_range_ratio) or isinstance(size, tuple):
            return size
        return max(math.floor(size * (1 - ratio)), 1), math.ceil(size * (1 + ratio))

    workloads = [replace(each, **_given_sizes(args)) for each in plan.workloads]
    if (warm_up := plan.warm_up) and not args.warm_up:
        warm_up = warm_up.within(workloads)
    if warm_up and args.num_warmups is not None:
        warm_up = replace(warm_up, num_prompts=args.num_warmups) if args.num_warmups else None
    workloads = [
        replace(each, prompt_len=varied(each.prompt_len), max_tokens=varied(each.max_tokens))
        for each in workloads
    ]
    return replace(plan, workloads=workloads, warm_up=warm_up)


async def _measure(
    args: argparse.Namespace, plan: Plan, extra_body: dict[str, Any]
) -> dict[str, Any]:
    from ..endpoint import Endpoint
    from .traffic import Traffic

    endpoint = Endpoint(args.base_url, args.api_key or os.environ.get(_KEY_VARIABLE), args.timeout)
    model = args.model or (await endpoint.model_card())["id"]
    traffic = Traffic(
        endpoint,
        model,
        args.request_rate,
        args.max_concurrency,
        args.seed,
        extra_body,
        args.endpoint,
        args.burstiness,
    )
    if warm_up := plan.warm_up:
        logger.info("Warming up with %s", warm_up.name)
        at_once = replace(traffic, request_rate=math.inf)
        _check_warm_up(warm_up, await at_once.run(warm_up, _fresh_jobs(warm_up)))

    results = []
    for workload in plan.workloads:
        runs: list[Run] = []
        while plan.needs_another_run([each.seconds for each in runs]):
            runs.append(await traffic.run(workload, _fresh_jobs(workload)))
            logger.info("%s: %.3f s", workload.name, runs[-1].seconds)
        results.append(summarise(workload, runs))
    return {
        "model": model,
        "url": endpoint.url,
        "endpoint": args.endpoint,
        "request_rate": args.request_rate if math.isfinite(args.request_rate) else None,
        "max_concurrency": args.max_concurrency,
        "seed": args.seed,
        "burstiness": args.burstiness,
        "sizes": _given_sizes(args),
        "range_ratio": args.random_range_ratio,
        "extra_body": extra_body,
        "warm_up": plan.warm_up_name,
        "versions": {"ferrule": __version__},
        "results": results,
    }


def _fresh_jobs(workload: Workload) -> list[Job]:
    """A server outlives this command, and its prefix cache remembers an earlier one's prompts."""
    return workload.jobs(secrets.randbits(64))


def _check_warm_up(workload: Workload, run: "Run") -> None:
    if errors := [visit.error for visit in run.visits if visit.error is not None]:
        raise RuntimeError(
            f"{len(errors)} of {len(run.visits)} requests of the warm-up, {workload.name}, failed "
            f"({errors[0]}); --warm-up picks another, or none"
        )


def _json_object(flag: str, text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise checks.invalid(flag, text, "a JSON object")


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
