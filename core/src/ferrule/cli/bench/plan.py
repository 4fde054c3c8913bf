"""What every kind of benchmark shares: the workloads, the warm-up, the repeats, the JSON file."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ferrule.text import checks

from .workloads import WORKLOADS, Workload

_DEFAULT_REPEATS = 3
_LONG_RUN_SECONDS = 6


def add_plan_flags(
    parser: argparse.ArgumentParser,
    default_workload: str,
    known: Mapping[str, Workload] = WORKLOADS,
) -> None:
    add = parser.add_argument
    add(
        "--workloads",
        "--workload",
        metavar="A,B",
        default=default_workload,
        help=f"from {', '.join(known)} (default: %(default)s)",
    )
    add(
        "--repeats",
        type=int,
        metavar="N",
        help=f"timed runs of each (default: {_DEFAULT_REPEATS}, "
        f"or 1 if it lasts {_LONG_RUN_SECONDS} s)",
    )
    add(
        "--warm-up",
        choices=[*WORKLOADS, "none"],
        metavar="WORKLOAD",
        help="run first and not timed, or none (default: batch32; cpu_single for cpu_ workloads)",
    )
    add("--json", "--output-json", type=Path, metavar="FILE", help="write the results here too")


@dataclass(frozen=True)
class Plan:
    workloads: list[Workload]
    warm_up: Workload | None
    num_repeats: int | None
    json_path: Path | None

    @classmethod
    def from_flags(
        cls, args: argparse.Namespace, known: Mapping[str, Workload] = WORKLOADS
    ) -> Self:
        names = [checks.choice("a workload", name, known) for name in args.workloads.split(",")]
        if args.repeats is not None:
            checks.integer("--repeats", args.repeats, 1)
        if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
            raise ValueError(
                f"--json {args.json} cannot be written; name a file in a writable folder"
            )
        is_small = all(name.startswith("cpu_") for name in names)
        warm_up = WORKLOADS.get(args.warm_up or ("cpu_single" if is_small else "batch32"))
        return cls([known[name] for name in names], warm_up, args.repeats, args.json)

    @property
    def warm_up_name(self) -> str:
        return self.warm_up.name if self.warm_up else "none"

    def needs_another_run(self, seconds_so_far: Sequence[float]) -> bool:
        if not self.num_repeats and seconds_so_far and seconds_so_far[0] >= _LONG_RUN_SECONDS:
            return False
        return len(seconds_so_far) < (self.num_repeats or _DEFAULT_REPEATS)

    def save(self, report: dict[str, Any]) -> None:
        if self.json_path:
            self.json_path.write_text(json.dumps(report, indent=2) + "\n")
