"""`ferrule bench`. Each kind of benchmark is a module, and `throughput` is the default kind."""

from typing import Any

from . import throughput


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time the engine on fixed workloads",
        description=throughput.__doc__,
        usage="%(prog)s [throughput] [flags]",
    )
    parser.add_argument("kind", nargs="?", choices=["throughput"], help="the kind of benchmark")
    throughput.add_flags(parser)
    parser.set_defaults(run=throughput.run)
