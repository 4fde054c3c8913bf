"""The device's memory. To torch_xla a tensor is only a formula until the next `sync`."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ferrule.backend import StaticBuffers

from . import tracer
from .runtime import torch_xla


class XlaBuffers(StaticBuffers):
    """A change runs at once. Else each later read would compute it all again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_dry_run = False
        self._writable: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = super().zeros(shape, dtype)
        self._writable[id(buffer)] = buffer
        return buffer

    def launch(self) -> None:
        torch_xla.sync()

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """The steps inside are traced, and never compiled or run."""
        self.is_dry_run = True
        try:
            with tracer.tracing(list(self._writable.values())):
                yield
        finally:
            self.is_dry_run = False
