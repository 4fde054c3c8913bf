"""Which bytes of which tensors each broadcast has. The sender works that out alike, and alone."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .messages import Packing

ALIGNMENT = 16


class Span(NamedTuple):
    """The bytes from `start` to `stop` of a tensor, which lie at `offset` in their broadcast."""

    tensor: int
    start: int
    stop: int
    offset: int

    @property
    def end(self) -> int:
        """In the broadcast."""
        return self.offset + self.stop - self.start


def broadcasts(sizes: Iterable[int], packing: Packing, buffer_bytes: int) -> Iterator[list[Span]]:
    """`sizes` are in bytes, and none is 0. A broadcast ends with its last span."""
    if packing == "split":
        return _split(sizes, buffer_bytes - buffer_bytes % ALIGNMENT)
    return _whole(sizes, buffer_bytes if packing == "whole" else 0)


def _whole(sizes: Iterable[int], threshold: int) -> Iterator[list[Span]]:
    """Tensors lie end to end, and the one that passes the threshold is a buffer's last."""
    spans: list[Span] = []
    for tensor, size in enumerate(sizes):
        spans.append(Span(tensor, 0, size, spans[-1].end if spans else 0))
        if spans[-1].end > threshold:
            yield spans
            spans = []
    if spans:
        yield spans


def _split(sizes: Iterable[int], capacity: int) -> Iterator[list[Span]]:
    """Each tensor begins aligned, and goes on in the next buffer when one is full."""
    spans: list[Span] = []
    offset = 0
    for tensor, size in enumerate(sizes):
        start = 0
        while start < size:
            spans.append(span := Span(tensor, start, min(size, start + capacity - offset), offset))
            start, offset = span.stop, span.end + -span.end % ALIGNMENT
            if offset == capacity:
                yield spans
                spans, offset = [], 0
    if spans:
        yield spans
