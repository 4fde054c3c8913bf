"""The `ferrule` command."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ferrule import __version__
from ferrule.api.logs import LEVEL_VARIABLE, show_logs

from . import (
    backends,
    batch,
    bench,
    compile,
    doctor,
    embed,
    explain,
    generate,
    kit,
    plan,
    serve,
    verify,
)
from .flags import Parser

logger = logging.getLogger(__name__)

# What a user can cause. Any other exception is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, RuntimeError, MemoryError)


def make_parser() -> Parser:
    parser = Parser(prog="ferrule", description="A language-model inference engine for any chip.")
    parser.add_argument("--version", action="version", version=f"ferrule {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    to_run = (generate, embed, serve, batch)
    for module in (*to_run, plan, explain, compile, verify, backends, kit, doctor, bench):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    try:
        args = parser.parse_args(argv)
        if "run" not in args:
            parser.print_help()
            return 2
        show_logs()
        with warnings.catch_warnings(), _handlers_restored():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            status = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        if argv is None:  # the process ends, and a second Ctrl-C need not wait for its clean-up
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        return 128 + signal.SIGPIPE
    except _USER_ERRORS as error:
        if os.environ.get(LEVEL_VARIABLE, "").upper() == "DEBUG":
            raise
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"ferrule: error: {message}", file=sys.stderr)
        return 1


@contextmanager
def _handlers_restored() -> Iterator[None]:
    """A command sets its own, uvloop leaves them behind, and the caller may go on."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
