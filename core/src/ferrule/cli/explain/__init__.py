"""`ferrule explain`: a model's graph, the kernels that run it, and what its steps cost."""

import argparse
from typing import Any

from ferrule.api.flags import size
from ferrule.text import checks

from ..model_flags import add_model_flags, byte_size, named_model


def add_commands(commands: Any) -> None:
    summary = "show a model's graph, which kernels run it and what a step reads, with no weights"
    parser = commands.add_parser("explain", help=summary, description=summary)
    parser.add_argument(
        "--profile",
        action="store_true",
        help="also time each kernel on the device, against its limit",
    )
    parser.add_argument(
        "--batch-size",
        type=size,
        default=1,
        metavar="N",
        help="the sequences in the decode step (default: 1)",
    )
    parser.add_argument(
        "--context-len",
        type=size,
        metavar="N",
        help="the tokens in each of them, and in the prefill's prompt (default: up to 512)",
    )
    parser.add_argument(
        "--device-memory",
        type=byte_size,
        default="80GiB",
        metavar="SIZE",
        help="tells a backend which of its chips is meant (default: 80GiB)",
    )
    add_model_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    num_seqs = checks.integer("--batch-size", args.batch_size, 1)
    if args.context_len is not None:
        checks.integer("--context-len", args.context_len, 1)
    engine_args, config, model = named_model(args, "explain")

    from ferrule.worker.explain import explain  # imports torch

    from .report import report

    ranks = explain(
        config, model, args.device_memory, num_seqs, args.context_len, profiles=args.profile
    )
    print(*(report(engine_args.model, rank) for rank in ranks), sep="\n\n\n")
    return 0
