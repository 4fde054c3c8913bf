"""How far this process has come in joining the other ranks, for a thread that watches it."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager


class Phase(enum.IntEnum):
    BEFORE = 0
    JOINING = 1
    JOINED = 2


_phase = Phase.BEFORE


def phase() -> Phase:
    return _phase


@contextmanager
def joining() -> Iterator[None]:
    """For making connections, which takes little time once every rank has come this far."""
    global _phase
    _phase = Phase.JOINING
    yield
    _phase = Phase.JOINED
