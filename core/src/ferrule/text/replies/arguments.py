"""Reading arguments that are written one by one, and passing them on as a JSON object."""

from typing import Any

from ..schemas.structure import Schema, child, types
from .cursor import Cursor, Reading, Write, ignore
from .formats import CallFormat, Literals, Tagged, words
from .matching import Slots, is_next, match, take
from .values import NOTHING, from_text, read_literal, to_json, with_type

_MAX_DEPTH = 64
_MEANS_STRING = ("true", "string")  # as in string="true" and type="string"
_LIST_ITEM = "item"


class ArgumentsReader:
    """Reads those of one call. The object is closed only if the call's tail is there."""

    def __init__(self, cursor: Cursor, call: CallFormat, schema: Schema, write: Write) -> None:
        assert isinstance(call.arguments, Tagged | Literals)
        self._cursor, self._root, self._write = cursor, schema, write
        self._call, self._format = call, call.arguments
        self._end = words(call.tail)[0]

    def has_start(self) -> Reading[bool]:
        """Say whether what comes next can be arguments."""
        return is_next(self._cursor, self._end, self._format.before)

    def read(self) -> Reading[bool]:
        """Step up to the call's tail, and say whether it came."""
        cursor, format, comma = self._cursor, self._format, ""
        self._write("{")
        while not (yield from is_next(cursor, self._end)):
            if not (slots := (yield from match(cursor, format.before, ignore))):
                return False
            self._write(f"{comma}{to_json(slots['{key}'])}: ")
            schema = child(self._root, slots["{key}"], self._root)
            if isinstance(format, Tagged):
                is_whole = yield from self._tagged(format, slots, schema)
            else:
                is_whole = yield from self._literal(format, schema)
            if not is_whole:
                return False
            yield from take(cursor, format.separator, ignore)
            comma = ", "
        self._write("}")
        return True

    def _literal(self, format: Literals, schema: Schema) -> Reading[bool]:
        allowed = types(schema, self._root)
        if (
            format.quote
            and "string" in allowed
            and (yield from take(self._cursor, format.quote, ignore))
        ):
            self._write('"')
            yield from self._cursor.until([format.quote], self._write_in_string)
            return self._end_string((yield from self._cursor.take(format.quote, ignore)))
        value = yield from read_literal(self._cursor, format.quote, self._ends_string)
        return value is not NOTHING and self._write_value(with_type(value, allowed))

    def _ends_string(self) -> Reading[bool]:
        """Some templates escape no quotes, so one ends a string only where the call goes on."""
        call, comma = self._call, self._format.separator
        after_tail = ("".join(words(call.closing)[:1])[:1], (call.separator or "") + call.head)
        endings = (f"{x}{call.tail}{y}" for x in ("", comma) for y in after_tail)
        return is_next(self._cursor, comma + self._format.before, *endings)

    def _tagged(self, format: Tagged, slots: Slots, schema: Schema) -> Reading[bool]:
        allowed, key = types(schema, self._root), slots["{key}"]
        is_said_to_be = slots.get("{type}") in _MEANS_STRING and (
            not allowed or "string" in allowed
        )
        if allowed == {"string"} or is_said_to_be:
            self._write('"')
            return self._end_string((yield from self._text(format, key, self._write_in_string)))
        if format.is_nested:
            return self._write_value((yield from self._nested(format, key, schema, 0)))
        parts: list[str] = []
        is_whole = yield from self._text(format, key, parts.append)
        return is_whole and self._write_value(from_text("".join(parts), allowed))

    def _text(self, format: Tagged, key: str, write: Write) -> Reading[bool]:
        """Step over a value and its closing tag. Such a tag before other text is part of it."""
        cursor, after = self._cursor, format.after.replace("{key}", key)
        yield from cursor.take(format.before[len(format.before.rstrip()) :], ignore)
        endings = [after, after.lstrip()]
        if format.wrapper and (yield from cursor.take(format.wrapper.opening, ignore)):
            endings = [format.wrapper.closing + each for each in endings]
        while ending := (yield from cursor.until(endings, write)):
            yield from cursor.take(ending, ignore)
            following = (self._end, format.separator + format.before)
            if format.is_nested or (yield from is_next(cursor, *following)):
                return True
            write(ending)
        return False

    def _nested(self, format: Tagged, key: str, schema: Schema, depth: int) -> Reading[Any]:
        cursor, allowed = self._cursor, types(schema, self._root)
        closing, pairs = format.after.replace("{key}", key), list[tuple[str, Any]]()
        may_have_tags = depth < _MAX_DEPTH and (not allowed or allowed & {"array", "object"})
        while may_have_tags and not (yield from is_next(cursor, closing)):
            if not (slots := (yield from match(cursor, format.before, ignore))):
                break
            name = slots["{key}"]
            inner = child(schema, None if "array" in allowed else name, self._root)
            pairs.append((name, (yield from self._nested(format, name, inner, depth + 1))))
        if pairs:
            values = [value for _, value in pairs]
            if NOTHING in values or not (yield from take(cursor, closing, ignore)):
                return NOTHING
            is_list = "array" in allowed if allowed else {name for name, _ in pairs} == {_LIST_ITEM}
            return values if is_list else dict(pairs)
        parts: list[str] = []
        if not (yield from self._text(format, key, parts.append)):
            return NOTHING
        if not parts and "string" not in allowed:
            return [] if "array" in allowed else {} if "object" in allowed else None
        return from_text("".join(parts), allowed)

    def _write_in_string(self, text: str) -> None:
        self._write(to_json(text)[1:-1])

    def _end_string(self, is_whole: bool) -> bool:
        self._write('"' * is_whole)
        return is_whole

    def _write_value(self, value: Any) -> bool:
        if value is not NOTHING:
            self._write(to_json(value))
        return value is not NOTHING
