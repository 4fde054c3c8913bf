"""`--config FILE.yaml`: a file of flags. A flag on the command line wins over the file's."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ferrule.text import checks
from ferrule.text.files import read_text

FLAG = "--config"

Actions = Mapping[str, argparse.Action]


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(FLAG, metavar="FILE", help="a YAML file of flags, as `name: value` lines")


def with_config(words: Sequence[str], actions: Actions) -> list[str]:
    """The command line with the file's flags added. Raises `ValueError` or `OSError`."""
    end = words.index("--") if "--" in words else len(words)
    paths: list[str] = []
    given = set()
    for index, word in enumerate(words[:end]):
        flag, has_value, value = word.partition("=")
        if flag in actions:
            given.add(actions[flag].dest)
        if flag == FLAG:
            paths += [value] if has_value else words[index + 1 : index + 2]
    if len(paths) > 1:
        raise ValueError(f"{FLAG} is given {len(paths)} times; merge the files into one")
    added = [word for path in paths for word in _file_words(path, actions, given)]
    return [*words[:end], *added, *words[end:]]


def _file_words(path: str, actions: Actions, given: set[str]) -> Iterator[str]:
    typed, literal = _load(path)
    for (key, value), as_written in zip(typed.items(), literal.values(), strict=True):
        flag = "--" + str(key).removeprefix("--").replace("_", "-")
        if flag not in actions or flag == FLAG:
            hint = checks.did_you_mean(flag[2:], [each[2:] for each in actions if each != FLAG])
            raise ValueError(f"{path} has the unknown key {checks.show(key)}{hint}")
        action = actions[flag]
        if action.dest in given or value is None:
            continue
        if action.nargs == 0:
            yield from _switch(flag, checks.flag(f"{key} in {path}", value), action)
        elif isinstance(value, list) and isinstance(action, argparse._AppendAction):
            yield from (f"{flag}={each}" for each in as_written)
        elif isinstance(value, list | dict):
            yield f"{flag}={json.dumps(value, default=str)}"
        else:
            yield f"{flag}={as_written}"


def _switch(flag: str, is_on: bool, action: argparse.Action) -> list[str]:
    negated = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
    return [flag] if is_on else [negated] if negated in action.option_strings else []


def _load(path: str) -> tuple[dict[Any, Any], dict[str, Any]]:
    """As YAML reads it, and with each value as written: to YAML, the key 0123 is the number 83."""
    import yaml

    text = read_text(path, "the config file")
    try:
        typed, literal = yaml.safe_load(text), yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:  # its own message quotes the line: a key?
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise ValueError(f"{path} is not valid YAML{place}: {problem or error}") from None
    if typed is None:
        return {}, {}
    if not isinstance(typed, dict) or typed.keys() != literal.keys():
        raise ValueError(f"{path} must hold `name: value` lines, one for each flag")
    return typed, literal
