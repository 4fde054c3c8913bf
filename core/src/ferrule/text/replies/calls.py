"""Reading tool calls in one of a model's formats.

Text that may be the start of a call is held back. Once a name and the start of its arguments are
there it is a call, and the arguments stream. If it stops looking like one before that, all of it
is part of the answer.
"""

import json
from collections.abc import Mapping

from ..schemas.structure import Schema
from .arguments import ArgumentsReader
from .cursor import Cursor, Reading, ignore
from .formats import CallFormat, Envelope, Json
from .matching import is_next, match, take, take_some
from .output import Output
from .pieces import CallEnd, CallStart

Tools = Mapping[str, Schema]
"""The schema of each tool's arguments, by its name."""

_ARGUMENTS_KEYS = ("arguments", "parameters")  # models mix these up
_IGNORED_KEYS = ("type", "id")
_LOOSE_SEPARATORS = (",", ";", "")


class CallReader:
    def __init__(self, cursor: Cursor, output: Output, tools: Tools) -> None:
        self.num_calls = 0
        self._cursor, self._output, self._tools = cursor, output, tools
        self._hold = output.hold
        self._is_whole = False  # the last call

    def read(self, format: CallFormat) -> Reading[bool]:
        """Read the calls after one opening. If they do not even begin, stay and return False."""
        cursor, num_before = self._cursor, self.num_calls
        # Models put JSON objects in a list, or one after another, whatever their format is.
        is_loose = isinstance(format.arguments, Envelope) and not format.head
        is_listed = is_loose and (yield from is_next(cursor, f"{format.opening} [ {{"))
        has_call = yield from self._call(format, format.opening + " [" * is_listed)
        while has_call:
            if self.num_calls == num_before or self._output.held:
                self._output.say_held()
                return True
            has_call = False
            for separator in _LOOSE_SEPARATORS if is_loose and self._is_whole else ():
                has_call = has_call or (yield from self._call(format, separator))
            if not has_call:
                yield from take_some(cursor, "]" * is_listed, ignore)
                yield from take_some(cursor, format.tail, ignore)
                if format.separator is not None and self._is_whole:
                    has_call = yield from self._call(format, format.separator)
        if self.num_calls > num_before:
            yield from take_some(cursor, format.closing, ignore)
        return self.num_calls > num_before

    def _call(self, format: CallFormat, lead: str) -> Reading[bool]:
        """Say whether anything was stepped over. What was no call is left held."""
        cursor, read = self._cursor, list[str]()
        if (slots := (yield from match(cursor, lead + format.head, read.append))) is None:
            return False
        name, arguments = slots.get("{name}"), format.arguments
        reader = None
        if isinstance(arguments, Json | Envelope):
            has_start = yield from is_next(cursor, "{")
        else:
            schema, write = self._tools.get(name or "", {}), self._output.write_arguments
            reader = ArgumentsReader(cursor, format, schema, write)
            has_start = yield from reader.has_start()
        if not has_start or (format.is_bare and name and name not in self._tools):
            cursor.unread("".join(read))
            return False
        if isinstance(arguments, Envelope):
            self._output.held += read
            yield from self._envelope(arguments, is_bare=format.is_bare)
        else:
            assert name
            self._begin(name)
            self._end((yield from reader.read() if reader else self._json()))
        return True

    def _json(self) -> Reading[bool]:
        yield from self._cursor.spaces(ignore)
        return (yield from self._cursor.json_value(self._output.write_arguments))

    def _envelope(self, envelope: Envelope, *, is_bare: bool) -> Reading[None]:
        """Read an object with a name and arguments, in either order."""
        arguments_keys = {envelope.arguments_key, *_ARGUMENTS_KEYS}
        expected = {envelope.name_key, envelope.id_key, *arguments_keys, *_IGNORED_KEYS} - {None}
        name, arguments, has_begun = None, None, False
        yield from self._take("{")
        while not (yield from self._take("}")):
            key = _as_string((yield from self._value()))
            if key not in expected or not (yield from self._take(":")):
                return self._drop_layout(has_begun)
            expected -= arguments_keys if key in arguments_keys else {key}
            if key in arguments_keys and name and (yield from is_next(self._cursor, "{")):
                has_begun = True
                self._begin(name)
                self._end((yield from self._json()))
                if not self._is_whole:
                    return None
            elif not (value := (yield from self._value())):
                return None
            elif key in arguments_keys:
                arguments = value
            elif key == envelope.name_key:
                name = _as_string(value)
                if not name or (is_bare and name not in self._tools):
                    return None
            yield from self._take(",")
        if has_begun:
            self._output.held.clear()
        elif name and (arguments or not is_bare):
            self._add_whole(name, arguments)

    def _drop_layout(self, has_begun: bool) -> None:
        """A call may lack its last brace."""
        if has_begun and not "".join(self._output.held).strip(" \n,"):
            self._output.held.clear()

    def _add_whole(self, name: str, value: str | None) -> None:
        """The arguments came before the name, or as a string of JSON, or not at all."""
        arguments = "{}" if value in (None, "null", '""') else _as_string(value) or value
        if arguments and arguments.lstrip().startswith("{"):
            self._begin(name)
            self._output.write_arguments(arguments)
            self._end(True)

    def _begin(self, name: str) -> None:
        self._output.held.clear()
        self._output.add(CallStart(name))
        self.num_calls += 1

    def _end(self, is_whole: bool) -> None:
        self._is_whole = is_whole
        self._output.add(CallEnd(is_whole))

    def _take(self, literal: str) -> Reading[bool]:
        return take(self._cursor, literal, self._hold)

    def _value(self) -> Reading[str]:
        """Step over a value and return its JSON, or "" if it is not whole."""
        yield from self._cursor.spaces(self._hold)
        held = self._output.held
        start = len(held)
        is_whole = yield from self._cursor.json_value(self._hold)
        return "".join(held[start:]) if is_whole else ""


def _as_string(value: str | None) -> str | None:
    """What a JSON string says, if it is one. Half a surrogate pair could not be sent on."""
    if not value or value[0] != '"':
        return None
    try:
        return json.loads(value).encode().decode()
    except ValueError:
        return None
