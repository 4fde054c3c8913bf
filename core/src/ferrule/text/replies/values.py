"""Values that a model does not write as JSON: Python's literals, and plain text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..schemas.structure import type_of
from .cursor import Cursor, Reading, Write, at_once, ignore

_IsEnd = Callable[[], Reading[bool]]

_QUOTES = ('"""', "'''", '"', "'")
_IN_WORD = re.compile(r"""[^\s,:()\[\]{}<"']*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_BRACKETS = {"(": "[", "[": "[", "{": "{", ")": "]", "]": "]", "}": "}"}
_ESCAPE = re.compile(r"\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U000[\da-fA-F]{5}|[nrtbf\\/'\"])")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
NOTHING = object()
"""In place of a value that is malformed."""


def to_json(value: Any) -> str:
    """Write a value. Half of a surrogate pair could not be sent on, so it becomes U+FFFD."""
    text = json.dumps(value, ensure_ascii=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def from_text(text: str, types: set[str]) -> Any:
    """Give a plain text one of the types that its schema names. It stays text if none fits."""
    value = _from_json(text)
    if value is NOTHING and types:
        value = at_once(text, _only_literal)
    if value is NOTHING or isinstance(value, str):
        return text
    return text if "string" in types and not _has_type(value, types) else value


def with_type(value: Any, types: set[str]) -> Any:
    """Mend a literal that has quotes where its schema wants none, or the other way round."""
    if not types or _has_type(value, types):
        return value
    if isinstance(value, str):
        return from_text(value, types)
    return to_json(value) if "string" in types and isinstance(value, int | float) else value


def read_literal(cursor: Cursor, quote: str | None, is_end: _IsEnd | None = None) -> Reading[Any]:
    """Step over one value, as Python or JavaScript write it, and return it or `NOTHING`.

    If the value is a string, `is_end` is asked after each quote that could end it.
    """
    tokens: list[str] = []  # of JSON
    depth = 0
    while not tokens or depth > 0:
        yield from cursor.spaces(ignore)
        character = yield from cursor.peek()
        if character in _BRACKETS and (depth or character in "([{"):
            depth += 1 if character in "([{" else -1
            if character in ")]}" and tokens[-1] == ",":
                tokens.pop()
            yield from cursor.step(ignore)
            tokens.append(_BRACKETS[character])
        elif character in (",", ":") and depth:
            if character == ":" and tokens[-1][0] != '"':  # a key such as 1
                tokens[-1] = f'"{tokens[-1]}"'
            yield from cursor.step(tokens.append)
        elif (token := (yield from _scalar(cursor, quote, None if depth else is_end))) is not None:
            tokens.append(token)
        else:
            return NOTHING
    return _from_json(" ".join(tokens))


def _scalar(cursor: Cursor, quote: str | None, is_end: _IsEnd | None) -> Reading[str | None]:
    parts: list[str] = []
    if quote and (yield from cursor.take(quote, ignore)):
        yield from cursor.until([quote], parts.append)
        return to_json("".join(parts)) if (yield from cursor.take(quote, ignore)) else None
    for each in _QUOTES:
        if (yield from cursor.take(each, ignore)):
            is_whole = yield from _quoted(cursor, each, is_end, parts.append)
            return to_json(_ESCAPE.sub(_unescaped, "".join(parts))) if is_whole else None
    yield from cursor.run(_IN_WORD, parts.append)
    if not (word := "".join(parts)) or not (yield from cursor.peek()):  # it may have been cut
        return None
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word.lower()) or to_json(word)


def _quoted(cursor: Cursor, quote: str, is_end: _IsEnd | None, write: Write) -> Reading[bool]:
    while marker := (yield from cursor.until([quote, "\\"], write)):
        yield from cursor.take(marker, ignore)
        if marker == quote and (not is_end or (yield from is_end())):
            return True
        write(marker)
        if marker != quote:
            yield from cursor.step(write)
    return False


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)


def _only_literal(cursor: Cursor) -> Reading[Any]:
    cursor.extend(" ", is_last=True)  # shows that a last word is whole
    value = yield from read_literal(cursor, None)
    yield from cursor.spaces(ignore)
    return NOTHING if (yield from cursor.peek()) else value


def _from_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        json.dumps(value := json.loads(text), allow_nan=False)
        return value
    return NOTHING


def _has_type(value: Any, types: set[str]) -> bool:
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)
