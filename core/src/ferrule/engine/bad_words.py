"""Which tokens would complete a bad word, at a cost that does not grow with their number."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ferrule.backend.layout import Ints


@dataclass(slots=True)
class BadWords:
    """A tree of the words' leads, read backwards from the end of the output."""

    endings: set[int] = field(default_factory=set)
    earlier: dict[int, "BadWords"] = field(default_factory=dict)

    @classmethod
    def of(cls, words: Iterable[tuple[int, ...]]) -> "BadWords":
        root = cls()
        for *lead, last in words:
            node = root
            for token_id in reversed(lead):
                node = node.earlier.setdefault(token_id, cls())
            node.endings.add(last)
        return root

    def completing(self, output_ids: Ints) -> set[int]:
        """The last tokens of the longer words whose lead ends the output."""
        found, node = set(), self
        for token_id in output_ids[::-1]:
            if token_id not in node.earlier:
                break
            node = node.earlier[token_id]
            found |= node.endings
        return found
