"""The engine's side of structured output: grammars compile elsewhere, and masks come back."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .grammar import Grammar

if TYPE_CHECKING:
    from .grammar_messages import Masks
    from .grammar_process import GrammarProcess, News

logger = logging.getLogger(__name__)

# llguidance bounds the work of a mask, to some milliseconds. This is for a process that is stuck.
_MAX_SECONDS = 60

Mask = NDArray[np.uint8]
"""A row of `Masks.bits`."""


class Matchers:
    """The process starts with the first grammar. If it dies, so do the samples that it served."""

    def __init__(self) -> None:
        self.vocabulary: list[bytes] = []
        self._process: GrammarProcess | None = None
        self._is_compiled: dict[int, bool] = {}  # for each key that the process has

    def compile(self, key: int, grammar: Grammar) -> None:
        if not (self._process and self._process.is_usable):
            from .grammar_process import GrammarProcess

            self.close()
            self._process = GrammarProcess(self.vocabulary)
        self._is_compiled[key] = False
        self._process.compile(key, grammar)

    def is_compiling(self, key: int) -> bool:
        return self._is_compiled.get(key) is False

    def poll(self, seconds: float) -> None:
        """Learn which compilations are over. One that failed will fail its first mask."""
        self._receive(seconds)

    def masks(self, samples: Sequence[tuple[int, int, list[int]]]) -> list[Mask | str]:
        """Feed each sample its new tokens, as in `Advance`. Gives its mask, or why it has none."""
        masks: list[Mask | str] = ["llguidance's process was lost"] * len(samples)
        places = [place for place, (key, *_) in enumerate(samples) if key in self._is_compiled]
        if not places or not (reply := self._ask([samples[place] for place in places])):
            return masks
        rows = np.frombuffer(reply.bits, np.uint8).reshape(len(places), -1)
        for at, place in enumerate(places):
            masks[place] = reply.errors[at].partition("\n")[0] if at in reply.errors else rows[at]
        return masks

    def release(self, key: int, index: int | None = None) -> None:
        """Forget one sample, or a grammar with all of its own."""
        if self._process and key in self._is_compiled:
            self._process.release(key, index)
            if index is None:
                del self._is_compiled[key]

    def close(self) -> None:
        """It can be used again."""
        if self._process:
            self._process.stop()
        self._process = None
        self._is_compiled.clear()

    def _ask(self, samples: list[tuple[int, int, list[int]]]) -> Masks | None:
        assert self._process
        self._process.advance(samples)
        while news := self._receive(_MAX_SECONDS):
            if news.masks:
                return news.masks
        if self._process:
            self._give_up(f"gave no mask for {_MAX_SECONDS} s")
        return None

    def _receive(self, seconds: float) -> News | None:
        try:
            news = self._process.receive(seconds) if self._process else None
        except EOFError:
            self._give_up("died")
            return None
        for key in news.compiled if news else ():
            if key in self._is_compiled:
                self._is_compiled[key] = True
        return news

    def _give_up(self, what: str) -> None:
        logger.error("llguidance's process %s, which ends the constrained samples it had", what)
        self.close()
