"""`ferrule backends`: what is installed, and what can be used."""

import argparse
from typing import Any

from ferrule.worker.discovery import HOW_TO_INSTALL, Candidate, discover

from .table import format_table


def add_commands(commands: Any) -> None:
    summary = "list each installed backend, usable or not, with the reason"
    commands.add_parser("backends", help=summary, description=summary).set_defaults(run=_run)


def _run(_: argparse.Namespace) -> int:
    candidates = discover()
    if not candidates:
        raise RuntimeError(f"no backend is installed; {HOW_TO_INSTALL}")
    print(format_backends(candidates))
    if not any(c.record and c.record.priority >= 0 for c in candidates):
        print(f"\n--device auto has none to choose; {HOW_TO_INSTALL}")
    return 0


def format_backends(candidates: list[Candidate]) -> str:
    rows = [
        (c.name, _status(c, c is candidates[0]), " ".join(c.reason.split())) for c in candidates
    ]
    return format_table(("Backend", "Status", "Reason"), rows)


def _status(candidate: Candidate, is_best: bool) -> str:
    if candidate.record is None:
        return "broken" if candidate.is_broken else "unusable"
    if candidate.record.priority < 0:
        return "usable by name"
    return "usable (auto)" if is_best else "usable"
