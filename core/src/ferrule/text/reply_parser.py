"""A reply's text becomes reasoning, content and tool calls: the same ones, however it is cut up.

Text that may be the start of a call is held back. Once a name and the first brace of its arguments
are there it is a call, and the arguments stream as the model wrote them. If it stops looking like
one before that, all of it is content.
"""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, field

from . import reasoning
from .cursor import Cursor, Reading
from .reasoning import Thinking
from .tool_formats import ID_START, NAME_END, ToolFormat

_ARGUMENTS_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("type", "id")
IN_NAME = re.compile(r"[\w.-]*")


@dataclass(frozen=True, kw_only=True)
class Calling:
    """The calls that a request looks for."""

    format: ToolFormat
    names: Container[str]
    """Without an opening, only these make a call: other JSON is an answer."""
    only_at_start: bool = False
    """The other choice is a constrained answer, in which a marker is just text."""


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None
    """Only in a call's first delta."""
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    def __init__(self, thinking: Thinking, calling: Calling | None) -> None:
        self.num_calls = 0
        self._cursor = Cursor()
        self._held: list[str] = []  # content, unless it turns out to belong to a marker or call
        self._hold = self._held.append
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: dict[int, tuple[str | None, list[str]]] = {}
        self._reading = self._reply(thinking, calling)

    def add(self, piece: str, *, is_last: bool) -> Delta:
        self._cursor.extend(piece, is_last=is_last)
        next(self._reading, None)
        calls = [CallDelta(i, name, "".join(parts)) for i, (name, parts) in self._calls.items()]
        delta = Delta("".join(self._reasoning), "".join(self._content), calls)
        for taken in (self._reasoning, self._content, self._calls):
            taken.clear()
        return delta

    def _reply(self, thinking: Thinking, calling: Calling | None) -> Reading[None]:
        if thinking is not Thinking.OVER:
            yield from self._thoughts(has_begun=thinking is Thinking.BEGUN)
        if calling:
            yield from self._answer_with_calls(calling)
        if not self.num_calls:
            self._content += self._held
        yield from self._cursor.rest(self._content.append)

    def _thoughts(self, *, has_begun: bool) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.spaces(self._hold)
        if not (yield from cursor.take(reasoning.OPENING, self._hold)):
            if not has_begun:
                return
            self._reasoning += self._held
        yield from cursor.until(reasoning.CLOSING, self._reasoning.append)
        for layout in (reasoning.CLOSING, *"\n" * reasoning.MAX_NEWLINES):
            yield from cursor.take(layout, self._hold)
        self._held.clear()

    def _answer_with_calls(self, calling: Calling) -> Reading[None]:
        cursor, opening = self._cursor, calling.format.opening
        yield from cursor.spaces(self._hold)
        if opening and (yield from cursor.take(opening, self._hold)):
            yield from self._group(calling.format, None)
        elif calling.format.may_be_bare:
            yield from self._group(calling.format, calling.names)
        if opening and (self.num_calls or not calling.only_at_start):
            while (yield from cursor.until(opening, self._say)):
                yield from cursor.take(opening, self._hold)
                yield from self._group(calling.format, None)
        yield from cursor.rest(self._say)

    def _group(self, format: ToolFormat, names: Container[str] | None) -> Reading[None]:
        """The calls that follow one opening. With `names`, there was none."""
        num_before = self.num_calls
        is_list = yield from self._take("[")
        if not is_list and format.may_lead_with_name and (yield from self._cursor.peek()) != "{":
            yield from self._call_by_name()
        else:
            while (yield from self._call(names)):
                self._held.clear()
                if not (yield from self._take(",")):
                    yield from self._take(";")
        if self.num_calls > num_before and not "".join(self._held).strip(" \n,;"):
            for closing in filter(None, ("]" * is_list, format.closing)):
                yield from self._cursor.spaces(self._hold)
                if (yield from self._cursor.take_start(closing, self._hold)):
                    self._held.clear()
        unused = "".join(self._held)
        self._held.clear()
        self._say(unused)

    def _call(self, names: Container[str] | None) -> Reading[bool]:
        """Whether there was a whole object that is a call."""
        if not (yield from self._take("{")):
            return False
        name, arguments, has_begun = None, None, False
        expected = {"name", *_ARGUMENTS_KEYS, *_IGNORED_KEYS}
        while not (yield from self._take("}")):
            key = _as_string((yield from self._value()))
            if key not in expected or not (yield from self._take(":")):
                return False
            expected -= set(_ARGUMENTS_KEYS) if key in _ARGUMENTS_KEYS else {key}
            yield from self._cursor.spaces(self._hold)
            if key in _ARGUMENTS_KEYS and name and (yield from self._cursor.peek()) == "{":
                has_begun = True
                if not (yield from self._stream_call(name)):
                    return False
            elif not (value := (yield from self._value())):
                return False
            elif key in _ARGUMENTS_KEYS:
                arguments = value
            elif key == "name":
                name = _as_string(value)
                if not name or (names is not None and name not in names):
                    return False
            yield from self._take(",")
        if not name or (names is not None and not has_begun and arguments is None):
            return False
        return has_begun or self._add_whole_call(name, arguments)

    def _call_by_name(self) -> Reading[None]:
        cursor = self._cursor
        parts: list[str] = []
        yield from cursor.run(IN_NAME, parts.append)
        self._held += parts
        if (yield from cursor.take(ID_START, self._hold)):
            yield from cursor.run(IN_NAME, self._hold)
        yield from cursor.take(NAME_END, self._hold)
        if parts and (yield from cursor.peek()) == "{":
            yield from self._stream_call("".join(parts))

    def _stream_call(self, name: str) -> Reading[bool]:
        self._begin_call(name)
        return self._cursor.json_value(self._write_arguments)

    def _add_whole_call(self, name: str, value: str | None) -> bool:
        """The arguments came before the name, or as a string of JSON, or not at all."""
        arguments = "{}" if value in (None, "null", '""') else _as_string(value) or value
        if not arguments or not arguments.lstrip().startswith("{"):
            return False
        self._begin_call(name)
        self._write_arguments(arguments)
        return True

    def _begin_call(self, name: str) -> None:
        self._held.clear()
        self._calls[self.num_calls] = (name, [])
        self.num_calls += 1

    def _write_arguments(self, text: str) -> None:
        self._calls.setdefault(self.num_calls - 1, (None, []))[1].append(text)

    def _take(self, literal: str) -> Reading[bool]:
        yield from self._cursor.spaces(self._hold)
        return (yield from self._cursor.take(literal, self._hold))

    def _value(self) -> Reading[str]:
        """The next JSON value's text, or "" if there is no whole one."""
        start = len(self._held)
        is_whole = yield from self._cursor.json_value(self._hold)
        return "".join(self._held[start:]) if is_whole else ""

    def _say(self, text: str) -> None:
        """Spaces at the end are held, since those before a call are only layout."""
        if words := text.rstrip():
            self._content += (*self._held, words)
            self._held.clear()
        self._hold(text[len(words) :])


def _as_string(value: str | None) -> str | None:
    """What a JSON string says, if it is one. Half a surrogate pair could not be sent on."""
    if not value or value[0] != '"':
        return None
    try:
        return json.loads(value).encode().decode()
    except ValueError:
        return None
