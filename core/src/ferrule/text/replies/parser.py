"""A reply's text becomes reasoning, answer and tool calls: the same ones, however it is cut up.

The time that it takes is linear in the reply's length.
"""

from dataclasses import dataclass

from .calls import CallReader, Tools
from .cursor import Cursor, Reading, Write, ignore
from .formats import ReplyFormat, Span, words
from .matching import take
from .output import Output
from .pieces import CallStart, Piece, Text
from .thinking import MAX_NEWLINES, Thinking


@dataclass(frozen=True)
class Calling:
    """The calls that a request looks for."""

    tools: Tools
    only_at_start: bool = False
    """The other choice is a constrained answer, in which a marker is just text."""


class ReplyParser:
    def __init__(
        self,
        format: ReplyFormat,
        thinking: Thinking,
        calling: Calling | None = None,
        write_preamble: Write = ignore,
    ) -> None:
        """`write_preamble` gets the raw text before the answer: the thinking, and its markers."""
        self.has_answer_begun = False
        self._format, self._calling, self._write_preamble = format, calling, write_preamble
        self._cursor, self._output = Cursor(), Output()
        self._calls = CallReader(self._cursor, self._output, calling.tools if calling else {})
        self._formats = format.calls if calling else ()
        self._triggers = list(dict.fromkeys(x.trigger for x in self._formats if not x.is_bare))
        self._draft: _CallsInThinking | None = None
        self._reading = self._reply(thinking)

    def add(self, text: str, *, is_last: bool) -> list[Piece]:
        self._cursor.extend(text, is_last=is_last)
        next(self._reading, None)
        return self._output.take()

    def _reply(self, thinking: Thinking) -> Reading[None]:
        cursor, output, format = self._cursor, self._output, self._format
        yield from self._preamble(thinking)
        self.has_answer_begun = True
        yield from self._calls_here(with_bare=True)
        only_at_start = self._calling and self._calling.only_at_start
        triggers = [] if only_at_start and not self._calls.num_calls else self._triggers
        closing = words(format.text.closing) if format.text else []
        markers = [*triggers, *closing, *filter(None, [format.restart])]
        while marker := (yield from cursor.until(markers, output.say if markers else self._pass)):
            if marker in closing:
                yield from cursor.take(marker, ignore)
            elif not (
                yield from self._restart() if marker == format.restart else self._calls_here()
            ):
                yield from cursor.take(marker, output.say)
        if not self._calls.num_calls:
            output.add(Text("".join(output.held)))

    def _pass(self, text: str) -> None:
        """Add to an answer in which no call can follow, so that nothing need be held."""
        self._output.add(Text("".join(self._output.held) + text))
        self._output.held.clear()

    def _preamble(self, thinking: Thinking) -> Reading[None]:
        cursor, format, write = self._cursor, self._format, self._write_preamble
        yield from take(cursor, format.restart, write)
        while (span := format.reasoning) and thinking is not Thinking.OVER:
            if (
                not (yield from take(cursor, span.opening, write))
                and thinking is not Thinking.BEGUN
            ):
                break
            yield from self._thoughts(span)
            yield from take(cursor, format.restart, write)
            thinking = Thinking.POSSIBLE if format.restart else Thinking.OVER
        yield from self._open_text(write)

    def _open_text(self, write: Write) -> Reading[bool]:
        for opening in self._format.text_openings:
            if (yield from take(self._cursor, opening, write)):
                yield from self._cursor.take(opening[len(opening.rstrip()) :], write)
                return True
        return False

    def _restart(self) -> Reading[bool]:
        """Begin another message, if a part of a reply follows the marker."""
        cursor, format = self._cursor, self._format
        yield from cursor.take(format.restart, ignore)
        if (yield from self._open_text(ignore)) or (yield from self._calls_here(with_bare=True)):
            return True
        if format.reasoning and (yield from take(cursor, format.reasoning.opening, ignore)):
            yield from cursor.until([format.reasoning.closing], self._output.think)
            return (yield from cursor.take(format.reasoning.closing, ignore)) or True
        cursor.unread(format.restart)
        return False

    def _calls_here(self, *, with_bare: bool = False) -> Reading[bool]:
        for format in self._formats:
            if (with_bare or not format.is_bare) and (yield from self._calls.read(format)):
                return True
        return False

    def _thoughts(self, span: Span) -> Reading[None]:
        """Read the thinking. Calls at its very end are real if nothing else follows them."""
        cursor, closing = self._cursor, span.closing
        while (
            marker := (yield from cursor.until([closing, *self._triggers], self._think))
        ) in self._triggers:
            assert self._calling
            self._draft = self._draft or _CallsInThinking(self._format, self._calling.tools)
            yield from cursor.take(marker, self._think)
        ending: list[str] = []
        for layout in (closing, *"\n" * MAX_NEWLINES):
            yield from cursor.take(layout, ending.append)
        if draft := self._draft:
            self._draft = None
            if not (yield from cursor.peek()) and draft.finish():
                return self._add_calls(draft.pieces)
            self._think("".join(draft.text))
        self._write_preamble("".join(ending))

    def _think(self, text: str) -> None:
        if draft := self._draft:
            if draft.add(text):
                return
            self._draft, text = None, "".join(draft.text)
        self._output.think(text)
        self._write_preamble(text)

    def _add_calls(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._output.add(piece)


class _CallsInThinking:
    """A stretch of thinking that has been nothing but calls of the request's tools so far."""

    def __init__(self, format: ReplyFormat, tools: Tools) -> None:
        self.text: list[str] = []
        self.pieces: list[Piece] = []
        self._parser, self._tools = ReplyParser(format, Thinking.OVER, Calling(tools)), tools

    def add(self, text: str, *, is_last: bool = False) -> bool:
        """Say whether that still holds."""
        self.text.append(text)
        self.pieces += (new := self._parser.add(text, is_last=is_last))
        names = (piece.name for piece in new if isinstance(piece, CallStart))
        return all(name in self._tools for name in names) and Text not in map(type, new)

    def finish(self) -> bool:
        return self.add("", is_last=True) and bool(self.pieces)


class AnswerStart:
    """Tells the thinking from what follows it, in a text that is still arriving."""

    def __init__(self, format: ReplyFormat, thinking: Thinking) -> None:
        self._preamble: list[str] = []
        self._parser = ReplyParser(format, thinking, None, self._preamble.append)
        self._unsure = ""

    def split(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Return the new text before the answer and in it. What may be either is held back."""
        if self._parser.has_answer_begun:
            return "", text
        self._parser.add(text, is_last=is_last)
        before = "".join(self._preamble)
        self._preamble.clear()
        self._unsure = (self._unsure + text)[len(before) :]
        return before, self._unsure if self._parser.has_answer_begun else ""
