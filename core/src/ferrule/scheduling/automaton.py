"""Following many words at once through a text that is still arriving, after Aho and Corasick."""

from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Self

START = 0

if TYPE_CHECKING:
    Table = array[int]
else:
    Table = array  # which takes no parameter before Python 3.12


def table(*values: int) -> Table:
    """Four bytes an entry, as in numpy, but as quick to index as a list."""
    return array("i", values)


@dataclass(frozen=True, eq=False, slots=True)
class Automaton:
    """A state stands for the longest end of the text so far that is the start of a word.

    Over a text, a step takes the same time however many words there are, and however long.
    States are numbered by their length, so a state's children are neighbours.
    """

    symbols: Table = field(default_factory=lambda: table(0))
    """The last one of each state."""
    first_children: Table = field(default_factory=table)
    fallbacks: Table = field(default_factory=lambda: table(START))
    """The state of the next longest end."""
    first_states: Table = field(default_factory=lambda: table(START))
    """Of each length."""

    @classmethod
    def of(cls, words: Iterable[tuple[int, ...]]) -> Self:
        self = cls()
        unvisited = deque([sorted(words)])  # for each state, the words that it begins
        while unvisited:
            state = len(self.first_children)
            if state == self.first_states[-1]:
                self.first_states.append(len(self.symbols))
            length = len(self.first_states) - 2
            self.first_children.append(len(self.symbols))
            longer = (word for word in unvisited.popleft() if len(word) > length)
            for symbol, group in groupby(longer, itemgetter(length)):
                self.fallbacks.append(self.step(self.fallbacks[state], symbol) if state else START)
                self.symbols.append(symbol)
                unvisited.append(list(group))
        self.first_children.append(len(self.symbols))
        return self

    def __len__(self) -> int:
        return len(self.symbols)

    def length(self, state: int) -> int:
        return bisect_right(self.first_states, state) - 1

    def step(self, state: int, symbol: int) -> int:
        symbols, first_children = self.symbols, self.first_children
        while True:
            end = first_children[state + 1]
            child = bisect_left(symbols, symbol, first_children[state], end)
            if child < end and symbols[child] == symbol:
                return child
            if state == START:
                return START
            state = self.fallbacks[state]

    def after(self, text: Iterable[int], state: int = START) -> int:
        for symbol in text:
            state = self.step(state, symbol)
        return state
