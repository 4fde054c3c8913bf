"""Ending a text at a stop string, without ever letting the start of one out."""

from collections.abc import Sequence


class StopFilter:
    """Text passes through, except for an end that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.match: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is safe to show. Once `match` is set, that was the last of it."""
        text, num_old = self._held + piece, len(self._held)
        if may_stop and (matches := self._matches(text, num_old)):
            end, index = min(matches)  # the first to be complete, however the text is cut up
            self.match, self._held = self._stops[index], ""
            return text[: end if self._include_stop else end - len(self.match)]
        cut = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str, num_old: int) -> list[tuple[int, int]]:
        """(end, index) of each stop string that ends in the new text."""
        return [
            (start + len(stop), index)
            for index, stop in enumerate(self._stops)
            if (start := text.find(stop, max(num_old - len(stop) + 1, 0))) >= 0
        ]


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that is a start of `stop`, short of all of it."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
