"""This checkout against another, in turns on one GPU: the main table, start-up and serving.

    python benchmarks/gpu/against.py OTHER_CHECKOUT [--parts 8b,1b,...] [--json FILE]

Each checkout runs its own benchmarks, in its own `.venv`. A figure that falls short of its goal is
measured again on both sides, in the other order, and the best run counts, as noise only slows one.
The part `transformers` sets this checkout's `model_impl="transformers"` against its zoo.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

HERE = Path(__file__).resolve().parents[2]
WORKLOADS = ("single", "batch32", "mixed", "prefill", "best_of")
START_UP, SERVED = "start-up", "served"
TIMEOUT_SECONDS = 180


class Part(NamedTuple):
    shape: str
    figures: tuple[str, ...]
    sides: tuple[str, str] = ("other", "this")
    goal: float = 0.98
    min_rounds: int = 1


PARTS = {
    "8b": Part("llama-3.1-8b", WORKLOADS),
    "1b": Part("llama-3.2-1b", WORKLOADS),
    "pythia": Part("pythia-2.8b", ("many",)),
    "qwen2": Part("qwen2-7b", ("single", "batch32", "long")),
    "mixture": Part("qwen3-30b-a3b", ("single", "batch32", "prefill")),
    "start-up": Part("llama-3.1-8b", (START_UP,), min_rounds=2),  # the first may build kernels
    "serving": Part("llama-3.2-1b", (SERVED,)),
    "transformers": Part("llama-3.2-1b", WORKLOADS, ("this", "transformers"), goal=0.95),
}


def measure(checkout, shape, figures, options):
    """Each figure, in seconds or tokens a second, and the benchmark's whole report."""

    def run(program, *words):
        command = [checkout / ".venv/bin/python", program, shape, *words]
        limit = ["timeout", str(TIMEOUT_SECONDS)]  # it also ends the children, which hold the GPU
        subprocess.run([*limit, *command], cwd=checkout, check=True, stdout=sys.stderr)

    with TemporaryDirectory() as folder:
        path = Path(folder, f"serving-{shape}.json")
        if figures == [SERVED]:
            flags = [
                f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in options.items()
            ]
            run("-mbenchmarks.serving", "--repeats=2", "--offline=1", "--out", folder, *flags)
            report, *_ = json.loads(path.read_text()).values()  # that of /v1/completions
            return {SERVED: report["results"][0]["tokens_per_second"]}, report
        names = "cpu_prefill" if figures == [START_UP] else ",".join(figures)  # the shortest
        flags = "--json", path, "--options", json.dumps(options)
        run("benchmarks/gpu/compare.py", names, *flags)
        report = json.loads(path.read_text())["ferrule"]
    if figures == [START_UP]:
        return {START_UP: report["first_token_seconds"]}, report
    return {name: report[name]["tokens_per_second"] for name in figures}, report


class Comparison:
    def __init__(self, other, options, json_path):
        self._sides = {
            "other": (other, options),
            "this": (HERE, options),
            "transformers": (HERE, options | {"model_impl": "transformers"}),
        }
        self._values, self._json_path = defaultdict(list), json_path
        self.rows, self.runs = [], []

    def compare(self, part, max_rounds):
        figures = part.figures
        for index in range(max(max_rounds, part.min_rounds)):
            for side in part.sides[:: -1 if index % 2 else 1]:
                wanted = [f for f in figures if len(self._values[side, part.shape, f]) <= index]
                if wanted and not self._run(side, part.shape, wanted):
                    return
            if index + 1 >= part.min_rounds:
                figures = [each for each in figures if not self._row(part, each)["is_met"]]
        self.rows += [self._row(part, figure) for figure in part.figures]
        self._save()

    def _run(self, side, shape, figures):
        (checkout, options), began = self._sides[side], time.monotonic()
        try:
            values, report = measure(checkout, shape, figures, options)
        except subprocess.CalledProcessError as error:
            values, report = {}, {"status": error.returncode}
        for figure, value in values.items():
            self._values[side, shape, figure].append(value)
        seconds = time.monotonic() - began
        self.runs.append(
            {"side": side, "shape": shape, "seconds": seconds, "values": values, "report": report}
        )
        self._save()
        listed = ", ".join(f"{figure} {value:,.1f}" for figure, value in values.items())
        print(f"{shape}, {side}, in {seconds:.0f} s: {listed or 'FAILED'}", flush=True)
        return bool(values)

    def _row(self, part, figure):
        best = min if figure == START_UP else max
        old, new = (best(self._values[side, part.shape, figure]) for side in part.sides)
        ratio = old / new if figure == START_UP else new / old
        row = {"shape": part.shape, "figure": figure, "sides": part.sides, "values": (old, new)}
        return row | {"ratio": ratio, "is_met": ratio >= part.goal}

    def _save(self):
        if self._json_path:
            self._json_path.write_text(json.dumps({"rows": self.rows, "runs": self.runs}) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("other", type=Path, metavar="OTHER_CHECKOUT")
    add("--parts", default=",".join(PARTS), help="default: %(default)s")
    add("--rounds", type=int, default=2, help="the most runs of a figure that falls short")
    add("--options", type=json.loads, default={}, help="LLM arguments for both sides, as JSON")
    add("--json", type=Path, help="every run's report, rewritten after each")
    args = parser.parse_args()
    names = args.parts.split(",")
    if unknown := set(names) - PARTS.keys():
        parser.error(f"no part is called {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    for checkout in (args.other, HERE):
        if not (checkout / ".venv/bin/python").exists():
            parser.error(f"{checkout} has no .venv; make one there with ./run")

    comparison = Comparison(args.other.resolve(), args.options, args.json)
    for name in names:
        comparison.compare(PARTS[name], args.rounds)
    for row in comparison.rows:
        cells = (f"{s:>12} {v:10,.1f}" for s, v in zip(row["sides"], row["values"], strict=True))
        verdict = f"{row['ratio']:7.1%}" + "  SHORT" * (not row["is_met"])
        print(f"{row['shape']:13} {row['figure']:8}", *cells, verdict)
    has_run = all(run["values"] for run in comparison.runs)
    return 0 if has_run and all(row["is_met"] for row in comparison.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
