"""Keeping Python's garbage collector out of the way, in a process that is the user's."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 1000  # collections of the middle generation: several million new objects


@contextmanager
def few_full_collections() -> Iterator[None]:
    """A full one walks all of torch while the device waits. Logprobs that pile up bring many.

    One that falls due meanwhile comes afterwards, so this belongs around the whole of a call.
    """
    young, middle, old = gc.get_threshold()
    if old >= _RARELY:
        yield
        return
    gc.set_threshold(young, middle, _RARELY)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@contextmanager
def importing_torch() -> Iterator[None]:
    """What the import makes joins the oldest generation, with no walk over it.

    Once torch is there, nothing is done: the user's garbage may hold tensors, and must not age.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # or the user's frozen objects would thaw
            gc.freeze()
            gc.unfreeze()
        gc.enable()
