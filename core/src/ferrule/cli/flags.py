"""The parser of every command, and the engine's flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ferrule.api.engine_args import DEFAULT_MODEL, AsyncEngineArgs, EngineArgs
from ferrule.api.flags import (
    FlexibleArgumentParser,
    add_hidden_flags,
    add_option_flags,
    given_options,
)
from ferrule.api.vllm_args import OTHER_NAMES
from ferrule.text import checks

from . import config


class Parser(FlexibleArgumentParser):
    """Flags are never abbreviated, and fail in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._variants: dict[str, Parser] = {}

    def add_variant(self, word: str, **options: Any) -> "Parser":
        """A parser that takes this one's place when `word` comes first."""
        self._variants[word] = Parser(prog=f"{self.prog} {word}", **options)
        return self._variants[word]

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if args and args[0] in self._variants:
            return self._variants[args[0]].parse_known_args(args[1:], namespace)
        if args is None or self._subparsers:
            return argparse.ArgumentParser.parse_known_args(self, args, namespace)
        parsed, unknown = super().parse_known_args(args, namespace)
        if flag := next((word for word in unknown if word.startswith("-")), None):
            name = flag.partition("=")[0].partition(".")[0]
            if name in self._option_string_actions:
                self.error(f"{name} takes no JSON, so it has no keys")
            hint = checks.did_you_mean(name, self._option_string_actions)
            self.error(f"unknown flag {checks.show(flag)}{hint}")
        if unknown:
            self.error(f"unexpected {checks.show(unknown[0])}; put quotes around text with spaces")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ferrule: error: {message} (see `{self.prog} --help`)\n")

    def _expanded(self, words: Sequence[str]) -> list[str]:
        words = super()._expanded(words)
        if config.FLAG not in self._option_string_actions:
            return words
        try:
            return config.with_config(words, self._option_string_actions)
        except (ValueError, OSError) as error:
            self.error(str(error))


def add_engine_flags(
    parser: argparse.ArgumentParser,
    options: type = EngineArgs,
    *,
    greedy_lists: bool = False,
    default_model: str = DEFAULT_MODEL,
) -> None:
    text = f"a folder, a GGUF file, or a name on the hub (default: {default_model})"
    parser.add_argument("--model", "-m", default=argparse.SUPPRESS, metavar="NAME", help=text)
    add_option_flags(parser, "engine", options, omit=["model"], greedy_lists=greedy_lists)
    add_hidden_flags(parser, OTHER_NAMES, greedy_lists=greedy_lists)


def given_engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return given_options(args, AsyncEngineArgs, OTHER_NAMES)


def output_file(flag: str, given: Path) -> Path:
    """Checked before the long work whose result goes there."""
    if (path := given.expanduser()).is_dir() or not path.parent.is_dir():
        raise ValueError(f"{flag} {given} must name a file in a folder that exists")
    return path
