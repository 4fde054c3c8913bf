"""Ferrule beside its peer over a wide matrix of cases, with the worst first.

    python -m benchmarks.matrix gpu.json
    python -m benchmarks.matrix cpu.json --llama-cpp LLAMA_CPP_BUILD --models FILE.gguf...

Stop it at any time. The same command goes on from there, and tries again what has failed.
"""

import argparse
import hashlib
import json
import re
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from signal import SIGTERM, default_int_handler, signal

from ferrule.api.speculation import NO_DRAFTS
from ferrule.cli.bench.shapes import ALL_SHAPES

from . import offline, report, served
from .cells import for_cpu, for_gpu
from .ledger import Ledger
from .models import Model

_ROOT = Path(__file__).parents[2]


def starters(setup, args):
    """For each engine: a context that gives a function from a cell to its figures."""
    library = served.library if setup.is_served else offline.library
    plain = {"device": args.device, "speculative_config": NO_DRAFTS}
    ours = partial(library, "ferrule", **plain | args.options)
    if not args.llama_cpp:
        return {"ferrule": ours, "vllm": partial(library, "vllm", **args.peer_options)}
    from . import llama_cpp

    peer = llama_cpp.server if setup.is_served else llama_cpp.offline
    return {"ferrule": ours, "llama.cpp": partial(peer, args.llama_cpp)}


def origin(args):
    sources = sorted([*_ROOT.glob("core/src/**/*"), *_ROOT.glob("backends/*/src/**/*")])
    code = b"".join(path.read_bytes() for path in sources if path.suffix in (".py", ".cpp", ".h"))
    peers = [each.version for each in distributions(name="vllm")]
    return {
        "code": hashlib.sha256(code).hexdigest()[:12],
        "peers": [str(args.llama_cpp.resolve())] if args.llama_cpp else peers,
        "options": [args.options, args.peer_options],
    }


def measure(cells, engines, model, ledger):
    """An engine that fails a cell is started again for the others."""
    for engine, start in engines.items():
        left = [cell for cell in cells if ledger.lacks(cell, engine, engines)]
        while left:
            failing = left  # all, if it does not start
            try:
                limits = model.limits
                with start(model) as time:
                    for cell in left[:]:
                        failing = [cell]
                        figures = time(cell)
                        ledger.note(cell, limit=limits[cell.name], **{engine: figures})
                        print(f"{cell.name}, {engine}: {figures}", flush=True)
                        left = left[1:]
            except Exception as error:
                for cell in failing:
                    ledger.note(cell, **{engine: repr(error)[:300]})
                left = [cell for cell in left if cell not in failing]


def main():
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("matrix", description=__doc__, formatter_class=as_written)
    add = parser.add_argument
    add("ledger", type=Path, help="a JSON file of what has been measured. The chart goes beside it")
    add("--models", nargs="+", help="shapes, by default all; with --llama-cpp, GGUF files")
    add("--llama-cpp", type=Path, metavar="BUILD", help="time the CPU, beside this build")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the cells that match")
    add("--options", type=json.loads, default={}, help="Ferrule's LLM arguments, as JSON")
    add("--peer-options", type=json.loads, default={}, help="vLLM's")
    add("--report", action="store_true", help="run nothing")
    args = parser.parse_args()
    args.device, peer = ("cpu", "llama.cpp") if args.llama_cpp else ("cuda", "vllm")
    if args.llama_cpp and not args.models:
        parser.error("--llama-cpp needs GGUF files; name them with --models")
    for model in args.models or ():
        if not (Path(model).is_file() if args.llama_cpp else model in ALL_SHAPES):
            shapes = f"no shape is called {model!r}; choose from {', '.join(ALL_SHAPES)}"
            parser.error(f"there is no file {model}" if args.llama_cpp else shapes)

    ledger, matrix = Ledger(args.ledger), for_cpu if args.llama_cpp else for_gpu
    cells = list(dict.fromkeys(matrix(args.models or list(ALL_SHAPES), ledger.seed)))
    if not any(args.only.search(cell.name) for cell in cells):
        parser.error(f"no cell matches {args.only.pattern!r}; --report without --only names them")
    try:
        ledger.keep_to(ledger.origin if args.report else origin(args))
    except ValueError as error:
        parser.error(str(error))
    signal(SIGTERM, default_int_handler)
    with suppress(KeyboardInterrupt):
        for setup in () if args.report else dict.fromkeys(cell.setup for cell in cells):
            own, engines = [cell for cell in cells if cell.setup == setup], starters(setup, args)
            chosen = [cell for cell in own if args.only.search(cell.name)]
            if any(ledger.lacks(cell, each, engines) for cell in chosen for each in engines):
                measure(chosen, engines, Model(setup, own, args.device), ledger)

    rows, missing = report.sort_out(cells, ledger, peer)
    if rows:
        print(f"\n{report.table(rows, peer)}")
        args.ledger.with_suffix(".md").write_text(report.chart(rows, peer))
    if missing:
        print(f"\n{len(missing)} cells of {len(cells)} have no ratio:")
        print(*(f"  {name} ({why})" for name, why in missing.items()), sep="\n")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
