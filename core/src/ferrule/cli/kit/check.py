"""`ferrule backend check`: the conformance suite, summed up by capability."""

from __future__ import annotations

import argparse
import logging
import os
import textwrap
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tqdm import tqdm

from ferrule.api.flags import json_value
from ferrule.api.logs import LEVEL_VARIABLE
from ferrule.text import checks
from ferrule.worker.discovery import usable_record

from ..flags import output_file
from ..table import format_table
from .report import markdown_report, verdict

if TYPE_CHECKING:
    from ferrule.conformance import Check, Target

_MAX_NAMES = 5  # of a capability's later failures


class _Outcome(NamedTuple):
    check: Check
    result: Literal["pass", "fail", "skip"]
    message: str = ""


def add_commands(commands: Any) -> None:
    summary = "run the conformance suite, and print pass, fail or skip for each capability"
    parser = commands.add_parser("check", help=summary, description=summary)
    parser.add_argument("name", metavar="NAME", help="an installed backend")
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATH",
        help="a capability, or a path in one such as model/llama/float32; may be repeated",
    )
    parser.add_argument(
        "--backend-options",
        type=json_value,
        default={},
        metavar="JSON",
        help="as the engine argument",
    )
    parser.add_argument("--fail-fast", action="store_true", help="stop at the first failure")
    parser.add_argument("--verbose", action="store_true", help="show every check and every failure")
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also write a page of Markdown, to publish"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    name = usable_record(args.name).name  # one error, not one for each check
    report = args.report and output_file("--report", args.report)

    from ferrule.conformance import CHECKS, Target  # imports torch

    backend_options = checks.mapping("--backend-options", args.backend_options)
    chosen, outcomes = _select(CHECKS, args.only), []
    with _quiet_engines(), Target(name, backend_options) as target:
        for check in tqdm(chosen, f"Checking {name}", unit="check", leave=False, disable=None):
            outcomes.append(outcome := _attempt(check, target))
            if args.verbose:
                tqdm.write(f"{outcome.result}  {check.name}")
            if args.fail_fast and outcome.result == "fail":
                break

    groups: dict[str, list[_Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(outcome.check.capability, []).append(outcome)
    for group in groups.values():
        _print_failures([each for each in group if each.result == "fail"], args.verbose)
    header = ("Capability", "Result", "Passed", "Failed", "Skipped", "")
    rows = [_summary(*each) for each in groups.items()]
    print(format_table(header, rows))
    if report:
        results = [(outcome.check.name, outcome.result) for outcome in outcomes]
        speed = _speed(name, backend_options, outcomes, len(CHECKS))
        page = markdown_report(name, backend_options, [header, *rows], results, len(CHECKS), speed)
        report.write_text(page, "utf-8")
    print(f"\n{verdict([outcome.result for outcome in outcomes], len(CHECKS))}")
    return int(any(outcome.result == "fail" for outcome in outcomes))


def _speed(
    name: str, backend_options: Mapping[str, Any], outcomes: list[_Outcome], num_checks: int
) -> str:
    from .speed import speed_section

    if sum(outcome.result != "fail" for outcome in outcomes) < num_checks:
        return "Kernels are timed only when every check has run, and none has failed."
    try:
        with _quiet_engines():
            return speed_section(name, backend_options)
    except ValueError as refusal:  # such as too little memory, which must not cost the report
        return f"The kernels were not timed: {refusal}."


def _select(everything: Sequence[Check], paths: list[str] | None) -> list[Check]:
    def under(path: str) -> list[Check]:
        if found := [c for c in everything if f"{c.name}/".startswith(f"{path.rstrip('/')}/")]:
            return found
        capabilities = ", ".join(dict.fromkeys(check.capability for check in everything))
        hint = checks.did_you_mean(path, [check.name for check in everything])
        raise ValueError(
            f"--only {checks.show(path)} is no check, nor in the capabilities {capabilities}{hint}"
        )

    wanted = {check for path in paths or [] for check in under(path)}
    return [check for check in everything if check in wanted or not paths]


def _attempt(check: Check, target: Target) -> _Outcome:
    from ferrule.conformance import Unsupported

    try:
        check.run(target)
    except Unsupported as reason:
        return _Outcome(check, "skip", str(reason))
    except (Exception, SystemExit) as error:
        if isinstance(error, AssertionError) and error.args and not error.__cause__:
            lines = [f"{line}\n" for line in (error, *getattr(error, "__notes__", ()))]
        else:  # the backend raised it, so where matters
            lines = traceback.format_exception(error, limit=-4)
        return _Outcome(check, "fail", "".join(lines))
    return _Outcome(check, "pass")


def _print_failures(failures: list[_Outcome], verbose: bool) -> None:
    """One fault fails many checks, and the first is the nearest to it."""
    shown = failures if verbose else failures[:1]
    for failure in shown:
        print(f"FAIL {failure.check.name}\n{textwrap.indent(failure.message, '    ')}")
    if others := [failure.check.name for failure in failures[len(shown) :]]:
        names = ", ".join(others[:_MAX_NAMES]) + ", ..." * (len(others) > _MAX_NAMES)
        print(f"    {len(others)} more failed, which --verbose shows: {names}\n")


def _summary(capability: str, outcomes: list[_Outcome]) -> list[str]:
    counts = Counter[str](outcome.result for outcome in outcomes)
    result = next(each for each in ("fail", "pass", "skip") if counts[each])
    endings: dict[str, list[str]] = {}  # reasons that differ in their last word are given once
    for reason in dict.fromkeys(each.message for each in outcomes if each.result == "skip"):
        start, _, last = reason.rpartition(" ")
        endings.setdefault(start, []).append(last)
    reasons = (f"{start} {', '.join(lasts)}" for start, lasts in endings.items())
    numbers = (str(counts[each]) for each in ("pass", "fail", "skip"))
    return [capability, result, *numbers, "; ".join(reasons)]


@contextmanager
def _quiet_engines() -> Iterator[None]:
    """The suite starts many, and each would log its start."""
    logger = logging.getLogger("ferrule")
    level = logger.level
    logger.setLevel(level if os.environ.get(LEVEL_VARIABLE) else logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
