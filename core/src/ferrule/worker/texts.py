"""What a pooling model's worker takes: whole texts, as arrays. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints

from .protocol import WorkerInfo

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Texts:
    """Tokenised texts, end to end. Each has from one token to `max_model_len`.

    Attributes:
        token_ids: [num_tokens]
        type_ids: [num_tokens] For BERT, 1 in the second text of a pair.
        starts: [num_texts + 1] Where each starts, and the last one ends.
        num_skipped: [num_texts] The first tokens, which are a prompt's and are not pooled.
    """

    token_ids: Ints
    type_ids: Ints
    starts: Ints
    num_skipped: Ints

    def __len__(self) -> int:
        return len(self.num_skipped)

    @property
    def lens(self) -> Ints:
        return np.diff(self.starts)

    def cut(self, start: int, stop: int) -> "Texts":
        starts = self.starts[start : stop + 1]
        tokens, skipped = slice(starts[0], starts[-1]), self.num_skipped[start:stop]
        return Texts(self.token_ids[tokens], self.type_ids[tokens], starts - starts[0], skipped)

    @staticmethod
    def join(parts: Sequence["Texts"]) -> "Texts":
        if len(parts) == 1:
            return parts[0]
        return Texts(
            np.concatenate([part.token_ids for part in parts]),
            np.concatenate([part.type_ids for part in parts]),
            starts_of(np.concatenate([part.lens for part in parts])),
            np.concatenate([part.num_skipped for part in parts]),
        )


def starts_of(lens: NDArray[np.integer]) -> Ints:
    return np.concatenate(([0], lens.cumsum()), dtype=np.int32)


class PoolingExecutor(Protocol):
    """A pooling model's worker, as the engine sees it."""

    info: WorkerInfo
    """A step is filled up to its `limits.max_num_tokens`. A longer text has a step to itself."""

    def pool(self, texts: Texts) -> Callable[[], Floats]:
        """Start a step, and return what waits for a row for each text, or for each token."""

    def num_late_compilations(self) -> int: ...

    def close(self) -> None: ...
