"""Flags made from the fields of `EngineArgs` and `SamplingParams`, so the two cannot drift."""

import argparse
import dataclasses
import json
import re
import types
import typing
from collections.abc import Container, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, NoReturn

from ferrule.api import engine_args
from ferrule.api.engine_args import AsyncEngineArgs, EngineArgs
from ferrule.text import checks

from . import config

_SHORT = {
    "model": "-m",
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
}
_LISTS = ("allowed_media_domains", "logits_processors")
_METAVARS = {int: "N", float: "X", str: "TEXT", dict: "JSON"}

_OWN_PARSING: dict[str, dict[str, Any]] = {
    "max_model_len": {"type": lambda word: -1 if word == "auto" else _integer(word)}
}


class Parser(argparse.ArgumentParser):
    """Flags take dashes or underscores, are never abbreviated, and fail in one line."""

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
            return super().parse_known_args(args, namespace)
        words = _with_dashes(args)
        if config.FLAG in self._option_string_actions:
            try:
                words = config.with_config(words, self._option_string_actions)
            except (ValueError, OSError) as error:
                self.error(str(error))
        parsed, unknown = super().parse_known_args(words, namespace)
        if flag := next((word for word in unknown if word.startswith("-")), None):
            hint = checks.did_you_mean(flag.partition("=")[0], self._option_string_actions)
            self.error(f"unknown flag {checks.show(flag)}{hint}")
        if unknown:
            self.error(f"unexpected {checks.show(unknown[0])}; put quotes around text with spaces")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ferrule: error: {message} (see `{self.prog} --help`)\n")


def add_option_flags(
    parser: argparse.ArgumentParser,
    title: str,
    options: type,
    *,
    omit: Container[str] = (),
    greedy_lists: bool = False,
) -> None:
    """A flag that is not given leaves no attribute, so the dataclass's default holds.

    A list's flag is repeated for each item; with `greedy_lists` it also takes all words after it.
    """
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(options):
        if field.name not in omit:
            group.add_argument(
                *_spellings(field.name),
                dest=field.name,
                default=argparse.SUPPRESS,
                help=field.metadata["help"] or argparse.SUPPRESS,
                **_parsing(field.type, greedy_lists) | _OWN_PARSING.get(field.name, {}),
            )


def add_engine_flags(
    parser: argparse.ArgumentParser, options: type = EngineArgs, *, greedy_lists: bool = False
) -> None:
    add_option_flags(parser, "engine", options, greedy_lists=greedy_lists)
    for name in (*engine_args.RETIRED, *engine_args.UNSUPPORTED):
        is_switch = name.startswith(("enable_", "disable_"))
        how: Any = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": _any_value}
        if greedy_lists and name in _LISTS:
            how = {"action": "extend", "nargs": "+"}
        hidden: Any = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        parser.add_argument(*_spellings(name), **hidden, **how)


def given_options(args: argparse.Namespace, options: type) -> dict[str, Any]:
    return {f.name: getattr(args, f.name) for f in dataclasses.fields(options) if f.name in args}


def given_engine_options(args: argparse.Namespace) -> dict[str, Any]:
    others = (*engine_args.RETIRED, *engine_args.UNSUPPORTED)
    return given_options(args, AsyncEngineArgs) | {n: getattr(args, n) for n in others if n in args}


def _spellings(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *([_SHORT[name]] if name in _SHORT else [])]


def _with_dashes(words: Sequence[str]) -> list[str]:
    """Only in flags' names: values, and all after `--`, stay as they are."""
    end = words.index("--") if "--" in words else len(words)
    name = re.compile(r"^--[\w-]+(?==|$)")
    flags = [name.sub(lambda match: match[0].replace("_", "-"), word) for word in words[:end]]
    return [*flags, *words[end:]]


def _parsing(annotation: Any, greedy_lists: bool) -> dict[str, Any]:
    kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    if listed := next((kind for kind in kinds if typing.get_origin(kind) is list), None):
        (item,) = typing.get_args(listed)
        how = {"action": "extend", "nargs": "+"} if greedy_lists else {"action": "append"}
        return {**how, "type": item, "metavar": _METAVARS[item]}
    kind = typing.get_origin(kinds[0]) or kinds[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": {dict: _json, int: _integer}.get(kind, kind), "metavar": _METAVARS[kind]}


def _integer(word: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    if scaled := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", word):
        base, power = 1000 if scaled[2].islower() else 1024, "kmg".index(scaled[2].lower()) + 1
        return int(Fraction(scaled[1]) * base**power)
    try:
        return int(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid int value: {checks.show(word)}") from None


def _json(word: str) -> Any:
    try:
        return json.loads(word)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{checks.show(word)} is not JSON ({error})") from None


def _any_value(word: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(word)
    return word
