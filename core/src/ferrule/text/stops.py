"""Ending a text at a stop string, without ever letting the start of one out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ferrule.scheduling.automaton import START, Automaton, table

if TYPE_CHECKING:
    from .replies.parser import AnswerStart


class StopStrings:
    """A list made ready to search for. All samples of all its prompts share this."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = strings
        self.initials = frozenset(string[0] for string in strings)
        words = [tuple(map(ord, string)) for string in strings]
        self.automaton = Automaton.of(words)
        self.matches = table(len(words)) * len(self.automaton)
        """For each state, the index of the first string that it ends in, or one past the last."""
        for index in reversed(range(len(words))):
            self.matches[self.automaton.after(words[index])] = index
        for state, fallback in enumerate(self.automaton.fallbacks):
            self.matches[state] = min(self.matches[state], self.matches[fallback])


class StopFilter:
    """Text passes through, except for an end that could still grow into a stop string."""

    def __init__(self, stops: StopStrings, *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._state = START
        self._held = ""
        self.match: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is safe to show. Once `match` is set, that was the last of it."""
        stops = self._stops
        if self._state == START and stops.initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        for end, character in enumerate(piece, len(self._held) + 1):
            self._state = stops.automaton.step(self._state, ord(character))
            if may_stop and (index := stops.matches[self._state]) < len(stops.strings):
                self.match, self._held = stops.strings[index], ""
                return text[: end if self._include_stop else end - len(self.match)]
        cut = len(text) - stops.automaton.length(self._state)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held, self._state = self._held, "", START
        return held


class AnswerStopFilter(StopFilter):
    """Looks for stop strings only in the answer, and lets the thinking before it through."""

    def __init__(self, stops: StopStrings, start: "AnswerStart", *, include_stop: bool) -> None:
        super().__init__(stops, include_stop=include_stop)
        self._start = start

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        thinking, answer = self._start.split(piece)
        return thinking + super().add(answer, may_stop=may_stop)

    def flush(self) -> str:
        return super().flush() + "".join(self._start.split("", is_last=True))
