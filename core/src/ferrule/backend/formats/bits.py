"""Numbers of a few bits in rows of bytes. Every function takes and gives [num_blocks, size]."""

import torch
from torch import Tensor


def unpack(packed: Tensor, num_bits: int, run: int = 1) -> Tensor:
    """A run of bytes holds that many codes in its lowest bits, as many in the next, and so on."""
    if num_bits == 8:
        return packed
    runs = packed.unflatten(1, (-1, run))
    planes = [runs >> shift & 2**num_bits - 1 for shift in range(0, 8, num_bits)]
    return torch.stack(planes, 2).flatten(1)


def pack(codes: Tensor, num_bits: int, run: int = 1) -> Tensor:
    """The inverse of `unpack`."""
    packed, *others = codes.unflatten(1, (-1, 8 // num_bits, run)).unbind(2)
    for index, plane in enumerate(others, 1):
        packed = packed | plane << index * num_bits
    return packed.flatten(1)


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes may lie anywhere."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def to_bytes(numbers: Tensor) -> Tensor:
    return from_bytes(numbers, torch.uint8)


def inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, scales.reciprocal())
