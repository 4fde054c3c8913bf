"""The page that `ferrule backend check --report` writes, for a vendor to publish."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from ferrule.worker.discovery import discover

from .. import doctor


def verdict(results: Sequence[str], num_checks: int) -> str:
    passed, failed, skipped = map(results.count, ("pass", "fail", "skip"))
    return (
        f"Of {num_checks} checks, {passed} passed, {failed} failed, {skipped} were skipped and "
        f"{num_checks - len(results)} were not run."
    )


def markdown_report(
    name: str,
    backend_options: Mapping[str, Any],
    summary: Sequence[Sequence[str]],
    results: Sequence[tuple[str, str]],
    num_checks: int,
    speed: str,
) -> str:
    """`summary` begins with its header. Tracebacks stay out, as they hold this machine's paths."""
    facts = [
        ("Date", datetime.now(UTC).date().isoformat()),
        ("Device", next(each.reason for each in discover() if each.name == name)),
        ("Backend options", json.dumps(backend_options)),
        *doctor.system(),
    ]
    sections = [
        f"# Ferrule conformance: {name}",
        verdict([result for _, result in results], num_checks),
        _table([("System", ""), *facts]),
        _table(summary),
        doctor.scrub(speed),
        _table([("Package", "Version"), *doctor.versions()]),
        _table([("Check", "Result"), *results]),
    ]
    return "\n\n".join(sections) + "\n"


def _table(rows: Sequence[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return doctor.scrub(text).replace("|", "\\|")

    header, *lines = (f"| {' | '.join(map(cell, row))} |" for row in rows)
    return "\n".join((header, "|---" * len(rows[0]) + "|", *lines))
