"""How far this process has come in its start-up, for a thread that watches it."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager


class Phase(enum.IntEnum):
    BEFORE = 0
    JOINING = 1
    JOINED = 2
    WARMING_UP = 3
    READY = 4


_phase = Phase.BEFORE


def phase() -> Phase:
    return _phase


def enter(phase: Phase) -> None:
    global _phase
    _phase = phase


@contextmanager
def joining() -> Iterator[None]:
    """For making connections, which takes little time once every rank has come this far."""
    enter(Phase.JOINING)
    yield
    enter(Phase.JOINED)
