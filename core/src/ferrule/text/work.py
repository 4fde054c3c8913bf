"""Counting work that the size of its input does not foretell, such as following references."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_meter = ContextVar[Callable[[int], None] | None]("meter", default=None)


@contextmanager
def metered(meter: Callable[[int], None]) -> Iterator[None]:
    """Give `meter` the steps that this thread counts. It may raise, which ends the work."""
    token = _meter.set(meter)
    try:
        yield
    finally:
        _meter.reset(token)


def count_steps(num_steps: int) -> None:
    """A step is about a microsecond of Python."""
    if meter := _meter.get():
        meter(num_steps)
