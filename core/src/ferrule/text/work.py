"""Counting work that the size of its input does not foretell, such as following references."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SCHEMAS = "the references, patterns and rules of its schemas and grammars"
IMAGES = "the pixels of its images"

_meter = ContextVar[Callable[[str, int], None] | None]("meter", default=None)


@contextmanager
def metered(meter: Callable[[str, int], None]) -> Iterator[None]:
    """Give `meter` the steps that this thread counts. It may raise, which ends the work."""
    token = _meter.set(meter)
    try:
        yield
    finally:
        _meter.reset(token)


def count_steps(what: str, num_steps: int) -> None:
    """A step is about a microsecond of Python, or 200 bytes."""
    if meter := _meter.get():
        meter(what, num_steps)
