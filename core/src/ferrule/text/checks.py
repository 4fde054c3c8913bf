"""Checks on what users pass. Each takes a value's name, and returns it as plain Python data."""

import difflib
import math
import numbers
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

INT64_MAX = 2**63 - 1


class InputError(ValueError):
    """A value that cannot be used. `parameter` names it, for callers that report that apart."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class ContextLengthError(InputError):
    """A prompt of at least `num_tokens` that outgrows the context. Clients then shorten theirs."""

    def __init__(self, message: str, parameter: str, num_tokens: int, max_len: int) -> None:
        super().__init__(message, parameter)
        self.num_tokens, self.max_len = num_tokens, max_len

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.parameter, self.num_tokens, self.max_len)


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print the very largest."""
        return repr(x) if x.bit_length() <= 128 else f"<an integer of {x.bit_length()} bits>"


_brief = _Brief()
_brief.maxstring = _brief.maxother = 80
show = _brief.repr
"""A repr that fits in a message, however large the value."""


def invalid(name: str, value: object, requirement: str) -> InputError:
    return InputError(f"{name} must be {requirement}, not {show(value)}", _root(name))


def unsupported(name: str, value: object, feature: str) -> InputError:
    return InputError(
        f"{name}={show(value)} needs {feature}, which Ferrule does not support; leave it out",
        _root(name),
    )


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name; empty if none comes close."""
    bare, names = str(word)[:100].lstrip("-"), {name.lstrip("-"): name for name in known}
    # Long names share much by chance, such as "enable-". In a short one a slip weighs more.
    matches = difflib.get_close_matches(bare, names, 1, 0.85 if len(bare) > 8 else 0.75)
    return f"; did you mean {names[matches[0]]!r}?" if matches else ""


def integer(name: str, value: Any, low: int = -INT64_MAX - 1, high: int = INT64_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise invalid(name, value, "an integer")
    if int(value) < low:
        raise invalid(name, value, f"at least {low}")
    if int(value) > high:
        raise invalid(name, value, f"at most {high}")
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is out of range."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    try:
        result = float(value) if is_number else math.nan
    except OverflowError:
        result = math.nan
    if not low <= result <= high or (above and result == low):
        span = f"above {low:g} and at most" if above else f"from {low:g} to"
        raise invalid(name, value, f"a number {span} {high:g}")
    return result


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (True, False):
        raise invalid(name, value, "True or False")
    return bool(value)


def text(name: str, value: Any, *, may_be_empty: bool = False) -> str:
    if not isinstance(value, str) or not (value or may_be_empty):
        raise invalid(name, value, "a string" if may_be_empty else "a string that is not empty")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
                f"U+{ord(value[error.start]):04X}; decode the text with its true encoding",
                _root(name),
            ) from None
    return value


def path(name: str, value: Any) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def choice(name: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise invalid(name, value, f"one of {', '.join(map(repr, choices))}")
    return value


def items(name: str, value: Any) -> list[Any]:
    """A list from a list, tuple, set, range, array or tensor."""
    listed = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(listed, list | tuple | set | frozenset | range):
        raise invalid(name, value, "a list")
    return list(listed)


def texts(name: str, value: Any) -> list[str]:
    return [text(name, each) for each in items(name, value)]


def mapping(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, (dict, Mapping)):  # the first is far quicker to test
        raise invalid(name, value, "a dict")
    return dict(value)


def _root(name: str) -> str:
    return name.partition("[")[0]
