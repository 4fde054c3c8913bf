"""Writing new weights into the layouts that the kernels read, at the addresses that graphs hold."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ferrule.backend import Buffers, Weight

from .matmuls import interleaved, repacked
from .packing import repack


class KernelBuffers(Buffers):
    def rewrite(self, runs: Iterable[tuple[Tensor, int, Tensor]]) -> None:
        for buffer, start, values in runs:
            _rewrite(buffer, start, values.to(self.device, buffer.dtype))
        torch.get_device_module(self.device).synchronize(self.device)

    def tensors_of(self, buffer: Tensor) -> list[Tensor]:
        packed = repacked.get(buffer)
        return [plane for plane in packed.tensors if plane is not None] if packed else [buffer]


def _rewrite(buffer: Tensor, start: int, values: Tensor) -> None:
    packed, count = repacked.get(buffer), len(values)
    rows: slice | Tensor = slice(start, start + count)
    if num_matrices := interleaved.get(buffer):
        height = (packed.num_rows if packed else len(buffer)) // num_matrices
        rows = _interleave(torch.arange(start, start + count, device=values.device), height)
    if packed:
        new = repack(Weight(values.contiguous(), packed.format))
        for plane, part in zip(packed.tensors, new.tensors, strict=True):
            if plane is not None and part is not None:
                axis = 2 if plane is packed.scales else 1
                plane.movedim(axis, 0)[rows] = part.movedim(axis, 0)[:count]
    elif buffer.itemsize == 1:  # FP8 has few kernels
        buffer.view(torch.uint8)[rows] = values.contiguous().view(torch.uint8)
    else:
        buffer[rows] = values


def _interleave(rows: Tensor, height: int) -> Tensor:
    """Where `interleave_gates` has put these rows, of a stack of matrices that are so high."""
    within, half = rows % height, height // 2
    return rows - within + 2 * (within % half) + within // half
