"""Keeping PyTorch's threads asleep during small work on the host."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_one_thread(*, when: bool = True) -> Iterator[None]:
    """Once woken, PyTorch's threads go on spinning on the cores of a backend's own runtime."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1 if when else num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)
