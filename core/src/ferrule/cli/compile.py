"""`ferrule compile`: a model's programs, built with no chip for a later start."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from .flags import add_engine_flags, output_file
from .model_flags import add_model_name, named_model


def add_commands(commands: Any) -> None:
    summary = "write a model's compiled programs to a file, with no chip"
    parser = commands.add_parser("compile", help=summary, description=summary)
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="FILE", help="for --compiled-programs"
    )
    add_model_name(parser)
    add_engine_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    path = output_file("--output", args.output)
    _, config, model = named_model(args, "compile", may_pool=True)

    from ferrule.worker.ahead_of_time import compile_to_file  # imports torch

    manifest, count = compile_to_file(config, model, path)
    cache = f", with {manifest.num_blocks:,} cache blocks" if manifest.num_blocks else ""
    print(
        f"Wrote {count} programs for {manifest.model} on {manifest.settings['device']}{cache}. "
        f"Start with the same arguments and --compiled-programs {shlex.quote(str(path))}"
    )
    return 0
