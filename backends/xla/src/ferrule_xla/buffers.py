"""The device's memory. To torch_xla a tensor is only a formula until the next `sync`."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Buffers

from . import tracer
from .runtime import torch_xla


class XlaBuffers(Buffers):
    """A change runs at once. Else each later read would compute it all again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_dry_run = False
        self._writable: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = super().zeros(shape, dtype)
        self._writable[id(buffer)] = buffer
        torch_xla.sync()
        return buffer

    def write(self, buffer: Tensor, rows: NDArray[np.int32], values: Tensor) -> None:
        super().write(buffer, rows, values)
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
