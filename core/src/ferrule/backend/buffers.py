"""The device's memory: all that the core keeps there, and every write to it between steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .layout import Ints

HOST = torch.from_numpy(np.empty(0)).device
NO_DATA = torch.device("meta")


class Buffers:
    """The default suits any device that PyTorch can make tensors on. Any other needs `Handles`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that steps or `write` change in place."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def put(self, name: str, tensor: Tensor) -> Tensor:
        """The buffer for a weight, which no step changes. It has the same `name` at every start.

        Weights come one at a time: on the host with `Backend.loads_on_host`, else on the device.
        """
        return tensor.to(self.device)

    def write(self, buffer: Tensor, rows: Ints, values: Tensor) -> None:
        """Overwrite some `rows` of `buffer`, all of whose axes but the last count as rows.

        `values` has its dtype, broadcasts to [len(rows), width], and may be on the host.
        """
        # The rows travel as a tensor, since a tracing compiler would bake in a Python index.
        index = torch.from_numpy(rows).to(self.device)
        table = buffer if buffer.ndim == 2 else buffer.flatten(0, -2)
        table.index_put_((index,), values.to(self.device))

    def rewrite(self, runs: Iterable[tuple[Tensor, int, Tensor]]) -> None:
        """Give weights new values, with the feature "weight_updates". Programs must see them.

        Each run is a buffer that `put` gave, an index on its first axis, and the values from there
        on, laid out as `put` got them. They may be on any device, and floats in any dtype. If
        `lower` has repacked a buffer, the backend keeps that tensor alive and repacks here too.
        """
        for buffer, start, values in runs:
            buffer[start : start + len(values)].copy_(values)

    def tensors_of(self, buffer: Tensor) -> list[Tensor]:
        """Those that hold the values of a buffer that `put` gave, if `lower` has repacked it."""
        return [buffer]


class Handles(Buffers, ABC):
    """Buffers in memory that PyTorch does not know, each made by `make_handle`.

    The core never computes on them. It prepares weights and encodes images on the host, so `put`
    and `write` get host tensors, and only what `Graphs.compile` returns ever runs on the device.
    An uncompiled step finds shapes alone, which is enough for `Memory.peak_bytes`.
    """

    def __init__(self) -> None:
        super().__init__(NO_DATA)

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def put(self, name: str, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def write(self, buffer: Tensor, rows: Ints, values: Tensor) -> None: ...

    def rewrite(self, runs: Iterable[tuple[Tensor, int, Tensor]]) -> None:
        """Through `write`, with a second handle that shapes the allocation as [first axis, rest].

        Override it if `write` goes by the allocation's own shape, or `put` lays weights out anew.
        """
        for buffer, start, values in runs:
            table = values.to(HOST, buffer.dtype).reshape(len(values), -1)
            flat = make_handle(allocation_of(buffer), (len(buffer), table.shape[1]), buffer.dtype)
            self.write(flat, np.arange(start, start + len(table), dtype=np.int32), table)


def torch_device(buffers: Buffers) -> torch.device:
    """Where PyTorch can compute between steps."""
    return HOST if isinstance(buffers, Handles) else buffers.device


def make_handle(allocation: object, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor with no data that stands for `allocation`, and keeps it for as long as it lives."""
    handle = torch.empty(shape, dtype=dtype, device=NO_DATA)
    vars(handle)["_allocation"] = allocation
    return handle


def allocation_of(handle: Tensor) -> Any:
    """What `make_handle` was given."""
    if "_allocation" not in vars(handle):
        raise ValueError(
            f"a {handle.dtype} tensor of shape {list(handle.shape)} is no handle; with `Handles`, "
            "each buffer must come from `Setup.buffers`, and `Transfers.upload` and programs "
            "must return handles"
        )
    return vars(handle)["_allocation"]
