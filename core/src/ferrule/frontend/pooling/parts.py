"""A call's texts in parts of about one step, which are tokenised, run and finished side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from ferrule.api.pooling_params import PoolingParams
from ferrule.backend.layout import Ints
from ferrule.backend.shapes import StepLimits
from ferrule.text import checks
from ferrule.text.batches import Tokenization
from ferrule.worker.texts import Floats, Texts

_CHARS_PER_TOKEN = 4


@dataclass(frozen=True, kw_only=True)
class Part:
    """Some consecutive texts, pairs or lists of token ids.

    Attributes:
        name: Of the argument that they are from, and `first` their place in it.
        max_tokens: For the text, or each of a pair, before the special tokens. 0 is no limit.
        label: How errors name a text, with `{}` for its place, if not as an entry of `name`.
        way_to_cut: How its caller asks for truncation.
    """

    name: str
    first: int = 0
    items: Sequence[Any]
    params: PoolingParams
    prompt: str
    how: Tokenization
    max_tokens: tuple[int, ...] = ()
    label: str = ""
    way_to_cut: str = "truncate_prompt_tokens=-1"

    def name_of(self, index: int) -> str:
        return (self.label or self.name + "[{}]").format(self.first + index)

    def describe(self, index: int) -> str:
        item = self.items[index]
        shown = item[-1] if isinstance(item, tuple) else item
        return self.name_of(index) + (f" ({checks.show(shown)})" if isinstance(shown, str) else "")

    def cut(self, limits: StepLimits) -> Iterator["Part"]:
        """Into parts that each have one kind of item, and by its length seem to fill a step."""
        first = self.first
        for kind, run in groupby(self.items, type):
            items = list(run)
            sizes = map(len, items) if kind is not tuple else (len(q) + len(d) for q, d in items)
            starts = np.append(0, np.fromiter(sizes, np.int64, len(items)).cumsum())
            room = limits.max_num_tokens * (1 if kind is np.ndarray else _CHARS_PER_TOKEN)
            start = 0
            while start < len(items):
                stop = int(starts.searchsorted(starts[start] + room, "right")) - 1
                stop = min(max(stop, start + 1), start + limits.max_num_seqs)
                yield replace(self, first=first + start, items=items[start:stop])
                start = stop
            first += len(items)


class Finished(NamedTuple):
    part: Part
    texts: Texts
    rows: Floats

    def split(self, *, by_token: bool) -> Iterator[tuple[Floats, Ints]]:
        """Each text's numbers, and its token ids."""
        for index, (start, stop) in enumerate(pairwise(self.texts.starts.tolist())):
            own = self.rows[start:stop] if by_token else self.rows[index]
            yield own, self.texts.token_ids[start:stop]
