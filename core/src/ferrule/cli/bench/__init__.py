"""`ferrule bench`. Each kind of benchmark is a module, and `throughput` is the default kind."""

from typing import Any

from . import serving, throughput


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time the engine, or a server, on fixed workloads",
        description=f"{throughput.__doc__} To time a server, see `ferrule bench serve --help`.",
        usage="%(prog)s [throughput] [flags]",
    )
    parser.add_argument("kind", nargs="?", choices=["throughput"], help="the kind of benchmark")
    throughput.add_flags(parser)
    parser.set_defaults(run=throughput.run)

    serve = parser.add_variant("serve", description=serving.__doc__, usage="%(prog)s [flags]")
    serving.add_flags(serve)
    serve.set_defaults(run=serving.run)
