"""Locks that a forked child does not wait for."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any


class ForkSafe:
    """A lock or semaphore that a child makes anew, if threads that it lacks were holding it."""

    def __init__(self, make: Callable[[], Any] = threading.RLock) -> None:
        self._make, self._lock = make, make()
        _LIVE.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _recover(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = self._make()


def _recover_all() -> None:
    for lock in _LIVE:
        lock._recover()


_LIVE = weakref.WeakSet[ForkSafe]()
os.register_at_fork(after_in_child=_recover_all)
