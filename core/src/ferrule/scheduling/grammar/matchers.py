"""The engine's side of structured output: grammars compile elsewhere, and masks come back."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .grammar import Grammar

if TYPE_CHECKING:
    from .messages import Masks
    from .process import GrammarProcess, News

logger = logging.getLogger(__name__)

# llguidance bounds the work of a mask, to some milliseconds. This is for a process that is stuck.
_MAX_SECONDS = 60

Mask = NDArray[np.uint8]
"""A bit for each id, lowest first. A grammar's has one more, for "it may end here"."""


@dataclass(slots=True)
class _Compilation:
    key: int
    grammar: Grammar
    num_requests: int = 0


class Matchers:
    """The process starts with the first grammar. If it dies, so do the samples that it served."""

    def __init__(self, *, waits: bool = False) -> None:
        """If it `waits`, every `poll` ends all compilations, so their speed decides nothing."""
        self._waits = waits
        self.vocabulary: list[bytes] = []
        self._process: GrammarProcess | None = None
        self._compilations: dict[int, _Compilation] = {}  # by the key of each request that has one
        self._shared: dict[int, _Compilation] = {}  # by the identity of their grammar
        self._unfinished: set[int] = set()

    def compile(self, key: int, grammar: Grammar) -> None:
        """`key` stands for the request from now on."""
        if not (self._process and self._process.is_usable):
            from .process import GrammarProcess

            self.close()
            self._process = GrammarProcess(self.vocabulary)
        if not (compilation := self._shared.get(id(grammar))):
            compilation = _Compilation(key, grammar)
            self._unfinished.add(key)
            self._process.compile(key, grammar)
            if grammar.is_shared:
                self._shared[id(grammar)] = compilation
        compilation.num_requests += 1
        self._compilations[key] = compilation

    def is_compiling(self, key: int) -> bool:
        return key in self._compilations and self._compilations[key].key in self._unfinished

    def poll(self, seconds: float) -> None:
        """Learn which compilations are over. One that failed will fail its first mask."""
        self._receive(seconds)
        while self._waits and self._unfinished:
            if not self._receive(_MAX_SECONDS) and self._process:
                self._give_up(f"compiled nothing for {_MAX_SECONDS} s")

    def masks(self, samples: Sequence[tuple[int, int, list[int]]]) -> list[Mask | str]:
        """Gives each sample's mask, or why it has none.

        A sample is its request's key, its index, and the tokens sampled since its last mask.
        The next call, of this or of `masks_ahead`, overwrites the masks.
        """
        return [mask for (mask,) in self._ask(samples, are_guesses=False)]

    def masks_ahead(self, samples: Sequence[tuple[int, int, list[int]]]) -> list[list[Mask | str]]:
        """As `masks`, but the tokens are guesses: each gets the mask that would follow it."""
        return self._ask(samples, are_guesses=True)

    def release(self, key: int, index: int, *, is_last: bool) -> None:
        """Forget a sample. A compilation goes with the last sample of its last request."""
        if not self._process or not (compilation := self._compilations.get(key)):
            return
        if is_last:
            del self._compilations[key]
            compilation.num_requests -= 1
        if compilation.num_requests:
            self._process.release(compilation.key, (key, index))
        else:
            self._process.release(compilation.key)
            self._shared.pop(id(compilation.grammar), None)
            self._unfinished.discard(compilation.key)

    def close(self) -> None:
        """It can be used again."""
        if self._process:
            self._process.stop()
        self._process = None
        for held in (self._compilations, self._shared, self._unfinished):
            held.clear()

    def _ask(
        self, samples: Sequence[tuple[int, int, list[int]]], *, are_guesses: bool
    ) -> list[list[Mask | str]]:
        masks: list[list[Mask | str]] = [
            ["llguidance's process was lost"] * (len(token_ids) if are_guesses else 1)
            for *_, token_ids in samples
        ]
        places = {
            place: (self._compilations[key].key, (key, index), token_ids)
            for place, (key, index, token_ids) in enumerate(samples)
            if key in self._compilations
        }
        if not places or not (process := self._process):
            return masks
        (process.look_ahead if are_guesses else process.advance)(list(places.values()))
        if reply := self._await_masks():
            wanted = [(masks[place], at) for place in places for at in range(len(masks[place]))]
            rows, errors = process.masks.first(len(wanted)), reply.errors
            for row, (own, at) in enumerate(wanted):
                own[at] = errors[row].partition("\n")[0] if row in errors else rows[row]
        return masks

    def _await_masks(self) -> Masks | None:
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
        if news:
            self._unfinished.difference_update(news.compiled)
        return news

    def _give_up(self, what: str) -> None:
        logger.error("llguidance's process %s, which ends the constrained samples it had", what)
        self.close()
