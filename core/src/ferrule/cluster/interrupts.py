"""Keeping Ctrl-C from tearing a message, or from reaching some ranks and not others."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def whole(on_torn: Callable[[str], None]) -> Iterator[None]:
    """Ctrl-C waits for the end of the block, which must be brief. Any other exception tears it."""
    caught: list[object] = []
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if callable(handler):
        signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    except BaseException as error:
        on_torn(f"{type(error).__name__} broke off a message to the engine's other processes")
        raise
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
            if caught:
                handler(signal.SIGINT, None)
