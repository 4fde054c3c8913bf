"""What guesses tokens."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints

from ..sequences import RunningBatch

NO_GUESS = -1


class Proposer(Protocol):
    is_cheap: bool
    """Whether to ask it about every row before choosing among them, or only about the chosen."""

    def propose(self, batch: RunningBatch, rows: NDArray[np.intp], lengths: Ints) -> Ints:
        """[len(rows), max(lengths)] What may follow each row's tokens, and then `NO_GUESS`.

        Guesses beyond a row's length are ignored.
        """

    def remember(self, batch: RunningBatch, row: int) -> None:
        """The sequence in that row is about to end."""

    def forget(self) -> None:
        """Drop all that it knows of rows and texts."""

    def close(self) -> None: ...
