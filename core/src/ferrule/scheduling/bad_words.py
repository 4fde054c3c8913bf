"""Which tokens would complete a bad word, at a cost that does not grow with their number."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ferrule.backend.layout import Ints

from .automaton import START, Automaton, Table, table

_EMPTY = 0


@dataclass(frozen=True, eq=False)
class BadWords:
    """A word is a lead and an ending, its last token. All is in arrays, which are quick to send."""

    leads: Automaton
    longest_leads: Table
    """For each state, the longest lead that it ends in. They are numbered from the empty one."""
    shorter_leads: Table
    """For each lead, the next longest that it ends in."""
    first_endings: Table
    """[num_leads + 1] Where each lead's begin."""
    endings: Ints

    @classmethod
    def of(cls, words: Iterable[tuple[int, ...]]) -> Self:
        by_lead = defaultdict(set)
        for word in words:
            by_lead[word[:-1]].add(word[-1])
        leads = Automaton.of(by_lead)
        by_state = {leads.after(lead): endings for lead, endings in by_lead.items()}
        longest, shorter, first_endings, endings = table(), table(), table(0), table()
        for state, fallback in enumerate(leads.fallbacks):
            inherited = _EMPTY if state == START else longest[fallback]
            if state == START or state in by_state:
                longest.append(len(shorter))
                shorter.append(inherited)
                endings.extend(by_state.get(state, ()))
                first_endings.append(len(endings))
            else:
                longest.append(inherited)
        return cls(leads, longest, shorter, first_endings, np.array(endings, np.int32))

    @property
    def whole(self) -> Ints:
        """The words of one token."""
        return self._endings_of(_EMPTY)

    @property
    def has_leads(self) -> bool:
        return len(self.leads) > 1

    def completing(self, state: int) -> list[Ints]:
        """The endings of each lead that the output ends in, given its state in `leads`."""
        found, lead = [], self.longest_leads[state]
        while lead != _EMPTY:
            found.append(self._endings_of(lead))
            lead = self.shorter_leads[lead]
        return found

    def _endings_of(self, lead: int) -> Ints:
        return self.endings[self.first_endings[lead] : self.first_endings[lead + 1]]
