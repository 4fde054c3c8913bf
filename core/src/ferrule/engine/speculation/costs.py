"""What drafts add to the time of a step, as measured on the steps that run."""

from collections import defaultdict, deque
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

_HOPE = 0.1
"""The share of a plain step that one more token for every row costs, until it is measured."""
_MIN_SAMPLES, _MAX_SAMPLES = 3, 5
_PLAIN_LIFE = 128  # steps, in which contexts grow
_RATIO_LIFE = 1024  # steps, after which a size that lost is tried again


class StepCosts:
    """Steps of decodes, by their numbers of rows and of draft tokens. Medians ride out a stall."""

    def __init__(self) -> None:
        self._num_steps = 0
        self._plain: dict[int, deque[float]] = defaultdict(_samples)
        self._ratios: dict[int, dict[int, deque[float]]] = defaultdict(
            lambda: defaultdict(_samples)
        )

    def add(self, num_rows: int, num_draft_tokens: int, seconds: float) -> None:
        load = _rounded(num_rows)
        self._num_steps += 1
        if self._num_steps % _RATIO_LIFE == 0:
            self._ratios.clear()
        if self._num_steps % _PLAIN_LIFE == 0:
            self.forget_plain()
        if not num_draft_tokens:
            self._plain[load].append(max(seconds, 1e-9))
        elif load in self._plain:
            ratio = max(seconds / median_low(self._plain[load]), 1)
            self._ratios[load][_rounded(num_draft_tokens)].append(ratio)

    def knows_plain(self, num_rows: int) -> bool:
        return _rounded(num_rows) in self._plain

    def forget_plain(self) -> None:
        self._plain.clear()

    def relative(self, num_rows: int, num_draft_tokens: NDArray[np.intp]) -> NDArray[np.float64]:
        """In plain steps of as many rows."""
        measured = self._ratios[_rounded(num_rows)]
        sizes = sorted(size for size, ratios in measured.items() if len(ratios) >= _MIN_SAMPLES)
        ratios = [median_low(measured[size]) for size in sizes]
        beyond = np.maximum(num_draft_tokens - max(sizes, default=0), 0)
        return np.interp(num_draft_tokens, [0, *sizes], [1, *ratios]) + beyond * (_HOPE / num_rows)


def _samples() -> deque[float]:
    return deque(maxlen=_MAX_SAMPLES)


def _rounded(count: int) -> int:
    """Down to three binary digits."""
    shift = max(count.bit_length() - 3, 0)
    return count >> shift << shift
