"""`ferrule backend`: commands for those who write one."""

from typing import Any

from . import check, new


def add_commands(commands: Any) -> None:
    summary = "start a backend package, or check one"
    parser = commands.add_parser("backend", help=summary, description=summary)
    actions = parser.add_subparsers(title="commands", metavar="{new,check}", required=True)
    new.add_commands(actions)
    check.add_commands(actions)
