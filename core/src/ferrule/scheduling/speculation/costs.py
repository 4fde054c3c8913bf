"""What drafts add to the time of a step, as measured on the steps that run."""

from collections import defaultdict, deque
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

_HOPE = 0.1
"""The share of a plain step that one more token for every row costs, until it is measured."""
_MIN_SAMPLES, _MAX_SAMPLES = 3, 5
_LIFE = 128
"""Steps, after which everything needs one more sample: contexts grow, and machines get busy."""


class StepCosts:
    """Steps of decodes, by their numbers of rows and of draft tokens.

    A size is judged by its best recent step. One that seems too cheap is used, and so measured
    again; one that a stall had made seem too dear would not be.
    """

    def __init__(self) -> None:
        self._num_steps = 0
        self._plain: dict[int, deque[float]] = defaultdict(_samples)
        self._ratios: dict[tuple[int, int], deque[float]] = defaultdict(_samples)

    def add(self, num_rows: int, num_draft_tokens: int, seconds: float) -> None:
        load = _rounded(num_rows)
        self._num_steps += 1
        if self._num_steps % _LIFE == 0:
            self.forget_plain()
            for ratios in self._ratios.values():
                while len(ratios) >= _MIN_SAMPLES:
                    ratios.popleft()
        if not num_draft_tokens:
            self._plain[load].append(max(seconds, 1e-9))
        elif load in self._plain:
            ratio = max(seconds / median_low(self._plain[load]), 1)
            self._ratios[load, _rounded(num_draft_tokens)].append(ratio)

    def knows_plain(self, num_rows: int) -> bool:
        return _rounded(num_rows) in self._plain

    def forget_plain(self) -> None:
        self._plain.clear()

    def relative(self, num_rows: int, num_draft_tokens: NDArray[np.intp]) -> NDArray[np.float64]:
        """In plain steps of as many rows."""
        wanted = _rounded(num_rows)
        measured = sorted(
            (size, min(ratios))
            for (load, size), ratios in self._ratios.items()
            if load == wanted and len(ratios) >= _MIN_SAMPLES
        )
        sizes, costs = zip((0, 1.0), *measured, strict=True)
        beyond = np.maximum(num_draft_tokens - sizes[-1], 0)
        return np.interp(num_draft_tokens, sizes, costs) + beyond * (_HOPE / num_rows)


def _samples() -> deque[float]:
    return deque(maxlen=_MAX_SAMPLES)


def _rounded(count: int) -> int:
    """Down to three binary digits."""
    shift = max(count.bit_length() - 3, 0)
    return count >> shift << shift
