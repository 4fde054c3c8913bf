"""Flags made from a dataclass of options, so that Python and the command line cannot drift."""

import argparse
import dataclasses
import json
import re
import sys
import types
import typing
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

from ferrule.text import checks

from . import vllm_args

_SHORT = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "speculative_config": "-sc",
    "enable_expert_parallel": "-ep",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
    "api_server_count": "-asc",
}
# argparse finds these at the start of any word, so a command that takes a prompt goes without.
_LETTERS = {"optimization_level": "-O", "nnodes": "-n", "node_rank": "-r"}
_METAVARS = {int: "N", float: "X", str: "TEXT", dict: "JSON"}
_OWN_PARSING: dict[str, dict[str, Any]] = {
    "max_model_len": {"type": lambda word: -1 if word.lower() == "auto" else size(word)},
    "hf_token": {"nargs": "?", "const": True},
}

_Setting = tuple[argparse.Action, list[str], Any]
"""A flag whose value is JSON, a path of keys in that, and the value there."""


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Flags take dashes or underscores, and `--flag.key.key value` sets a part of a JSON value."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self._expanded(sys.argv[1:] if args is None else args)
        settings: list[_Setting] = []
        parsed, unknown = super().parse_known_args(list(self._undotted(words, settings)), namespace)
        for action, keys, value in settings:
            setattr(parsed, action.dest, _with(getattr(parsed, action.dest, None), keys, value))
        return parsed, unknown

    def _expanded(self, words: Sequence[str]) -> list[str]:
        """With dashes in flags' names. Values, and all after `--`, stay as they are."""

        def dashed(match: re.Match[str]) -> str:
            is_as_defined = match[0] in self._option_string_actions
            return match[0] if is_as_defined else match[0].replace("_", "-")

        end = words.index("--") if "--" in words else len(words)
        return [*(re.sub(r"^--[\w-]+(?=[=.]|$)", dashed, w) for w in words[:end]), *words[end:]]

    def _undotted(self, words: Iterable[str], settings: list[_Setting]) -> Iterator[str]:
        """The other words. The dotted flags go into `settings`."""
        rest = iter(words)
        for word in rest:
            name, has_value, text = word.partition("=")
            flag, *keys = name.removesuffix("+").split(".")
            action = self._option_string_actions.get(flag)
            if word == "--":
                yield from (word, *rest)
            elif not (keys and action and action.type in (json_value, _any_value)):
                yield word
            elif (given := text if has_value else next(rest, None)) is None or not all(keys):
                self.error(f"{checks.show(name)} needs a key after each dot, and a value")
            else:
                value = given.split(",") if name.endswith("+") else _any_value(given)
                settings.append((action, keys, value))


def _with(whole: Any, keys: list[str], value: Any) -> Any:
    """`whole` with `value` at that path. Lists join."""
    if not keys:
        return whole + value if isinstance(whole, list) and isinstance(value, list) else value
    parts = whole if isinstance(whole, dict) else {}
    return parts | {keys[0]: _with(parts.get(keys[0]), keys[1:], value)}


def add_option_flags(
    parser: argparse.ArgumentParser,
    title: str,
    options: type,
    *,
    omit: Container[str] = (),
    greedy_lists: bool = False,
    defaults: dict[str, Any] | None = None,
) -> None:
    """A flag that is not given leaves no attribute, so the dataclass's default holds.

    A list's flag is repeated for each item; with `greedy_lists` it also takes all words after it.
    `defaults` are what the help shows in place of the dataclass's.
    """
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(options):
        if field.name not in omit:
            default = (defaults or {}).get(field.name, field.default)
            group.add_argument(
                *_spellings(field.name, _SHORT),
                dest=field.name,
                default=argparse.SUPPRESS,
                help=_help(field.metadata["help"], default),
                **_parsing(field.type, greedy_lists) | _OWN_PARSING.get(field.name, {}),
            )


def add_hidden_flags(
    parser: argparse.ArgumentParser,
    names: Iterable[str],
    *,
    switches: str = vllm_args.SWITCHES,
    greedy_lists: bool = False,
) -> None:
    """For arguments that are no fields. A flag that `parser` has already keeps its meaning."""
    on_or_off, lists = switches.split(), vllm_args.LISTS.split()
    for name in names:
        how: Any = {"type": _any_value}
        if re.match("(en|dis)able_(?!access_log_for)", name) or name in on_or_off:
            how = {"action": argparse.BooleanOptionalAction}
        elif name in lists and greedy_lists:
            how = {"action": "extend", "nargs": "+"}
        spellings = _spellings(name, _SHORT | _LETTERS if greedy_lists else _SHORT)
        if not parser._option_string_actions.keys() & spellings:
            hidden: Any = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            parser.add_argument(*spellings, **hidden, **how)


def given_options(
    args: argparse.Namespace, options: type, others: Iterable[str] = ()
) -> dict[str, Any]:
    names = (*(field.name for field in dataclasses.fields(options)), *others)
    return {name: getattr(args, name) for name in names if name in args}


def size(word: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. With a B, 8GB is decimal and 8GiB binary."""
    if scaled := re.fullmatch(r"(\d{1,30}(?:\.\d{1,30})?)([kmgtKMGT])(i?B)?", word):
        number, prefix, unit = scaled.groups()
        base = 1024 if unit == "iB" or (not unit and prefix.isupper()) else 1000
        return int(Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1))
    try:
        return int(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid int value: {checks.show(word)}") from None


def json_value(word: str) -> Any:
    try:
        return json.loads(word)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{checks.show(word)} is not JSON ({error})") from None


def _any_value(word: str) -> Any:
    for parse in (json_value, size):
        with suppress(argparse.ArgumentTypeError):
            return parse(word)
    return {"True": True, "False": False, "None": None}.get(word, word)


def _spellings(name: str, short: dict[str, str]) -> list[str]:
    return [f"--{name.replace('_', '-')}", *([short[name]] if name in short else [])]


def _help(text: str, default: Any) -> str:
    """An option with no text is hidden. Where None is the default, the text says what it means."""
    if not text:
        return argparse.SUPPRESS
    shown = ("off", "on")[default] if isinstance(default, bool) else default
    return (text if shown in (None, "") else f"{text} (default: {shown})").replace("%", "%%")


def _parsing(annotation: Any, greedy_lists: bool) -> dict[str, Any]:
    kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    if listed := next((kind for kind in kinds if typing.get_origin(kind) is list), None):
        (item,) = typing.get_args(listed)
        how = {"action": "extend", "nargs": "+"} if greedy_lists else {"action": "append"}
        return {**how, "type": item, "metavar": _METAVARS[item]}
    kind = typing.get_origin(kinds[0]) or kinds[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": {dict: json_value, int: size}.get(kind, kind), "metavar": _METAVARS[kind]}
