"""The device's memory: all that the core keeps there, and every write to it between steps."""

import numpy as np
import torch
from torch import Tensor

from .layout import Ints

HOST = torch.from_numpy(np.empty(0)).device


class Buffers:
    """The default suits any device that PyTorch can make tensors on.

    A buffer is a handle. Outside a step the core only passes it back here, so a chip with memory of
    its own may return tensors on the meta device, and keep its own allocation for each.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that steps or `write` change in place."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def put(self, name: str, tensor: Tensor) -> Tensor:
        """The buffer for a weight, which is the same `name` at every start.

        Weights come one at a time: on the host with `Backend.loads_on_host`, else on the device.
        """
        return tensor.to(self.device)

    def write(self, buffer: Tensor, rows: Ints, values: Tensor) -> None:
        """Overwrite some `rows` of `buffer`, all of whose axes but the last count as rows.

        `values` is [len(rows), width], or one row for them all, and may be on the host.
        """
        # The rows travel as a tensor, since a tracing compiler would bake in a Python index.
        index = torch.from_numpy(rows).to(self.device)
        table = buffer if buffer.ndim == 2 else buffer.flatten(0, -2)
        table.index_put_((index,), values.to(self.device, buffer.dtype))
