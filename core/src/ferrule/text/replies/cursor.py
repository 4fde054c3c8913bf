"""Reading a text that is still arriving, as if it were all there.

The methods are generators, which yield while they need more text. So a parser is written straight
through, and what it finds cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")

Reading = Generator[None, None, _Result]
Write = Callable[[str], object]

_SPACES = re.compile(r"\s*")
_IN_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_BRACKETS = re.compile(r'[^"{}\[\]<]*')  # a tag ends a value that was never closed


class Cursor:
    """All that it steps over goes to a `write`, as soon as it is certain."""

    def __init__(self) -> None:
        self._text, self._at, self._is_whole = "", 0, False

    def extend(self, piece: str, *, is_last: bool) -> None:
        self._text, self._at, self._is_whole = self._text[self._at :] + piece, 0, is_last

    def unread(self, text: str) -> None:
        """Go back over the text that was stepped over last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._is_whole:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, literal: str, write: Write) -> Reading[bool]:
        """Step over `literal`, if it comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._is_whole or not literal.startswith(ahead):
                return False
            yield
        self._step_to(self._at + len(literal), write)
        return True

    def take_start(self, literal: str, write: Write) -> Reading[bool]:
        """As `take`, but the text may end within `literal`."""
        if (yield from self.take(literal, write)):
            return True
        rest = self._text[self._at :]
        return bool(rest) and literal.startswith(rest) and (yield from self.take(rest, write))

    def run(self, characters: re.Pattern[str], write: Write) -> Reading[None]:
        """Step over a run of one class of characters."""
        while True:
            match = characters.match(self._text, self._at)
            assert match
            self._step_to(match.end(), write)
            if self._at < len(self._text) or self._is_whole:
                return
            yield

    def spaces(self, write: Write) -> Reading[None]:
        return self.run(_SPACES, write)

    def until(self, markers: Sequence[str], write: Write) -> Reading[str]:
        """Step up to the first of `markers` and return it, or to the end and return ""."""
        others = _without_initials(tuple(markers))
        while True:
            yield from self.run(others, write)
            if self._at == len(self._text):
                return ""
            for marker in markers:
                if (yield from self.take(marker, ignore)):
                    self.unread(marker)
                    return marker
            self._step_to(self._at + 1, write)

    def step(self, write: Write) -> Reading[None]:
        """Step over one character."""
        yield from self.take((yield from self.peek()), write)

    def rest(self, write: Write) -> Reading[None]:
        while (yield from self.peek()):
            self._step_to(len(self._text), write)

    def json_value(self, write: Write) -> Reading[bool]:
        """Step over one value, going by its quotes and brackets alone. Whether it was whole."""
        depth = 0
        while True:
            yield from self.run(_IN_BRACKETS if depth else _IN_SCALAR, write)
            character = yield from self.peek()
            if character == '"':
                if not (yield from self._json_string(write)):
                    return False
            elif character in ("{", "[") or (depth and character in ("}", "]")):
                depth += 1 if character in "{[" else -1
                self._step_to(self._at + 1, write)
            else:
                return bool(character) and not depth
            if not depth:
                return True

    def _json_string(self, write: Write) -> Reading[bool]:
        while (yield from self.peek()):
            self._step_to(self._at + 1, write)  # the first quote, or an escaped character
            yield from self.run(_IN_STRING, write)
            if not (yield from self.take("\\", write)):
                return (yield from self.take('"', write))
        return False

    def _step_to(self, end: int, write: Write) -> None:
        if end > self._at:
            write(self._text[self._at : end])
            self._at = end


def ignore(text: str) -> None:
    """The `Write` for text that is only layout."""


def at_once(text: str, read: Callable[[Cursor], Reading[_Result]]) -> _Result:
    """Read a text that is all there."""
    cursor = Cursor()
    cursor.extend(text, is_last=True)
    try:
        next(read(cursor))
    except StopIteration as end:
        return end.value
    raise AssertionError("nothing waits for more of a whole text")


@lru_cache(256)
def _without_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join(marker[0] for marker in markers))
    return re.compile(f"[^{initials}]*" if initials else "(?s:.*)")
