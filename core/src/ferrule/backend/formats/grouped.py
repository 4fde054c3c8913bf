"""The blocks that hold other checkpoints' codes and scales as they are.

Each `*_blocks` function lays out [num_blocks, num_values] uint8 codes with their scales. Unless a
layout says otherwise, codes of 4 bits lie in order, the first in a byte's low half.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import fp8
from .bits import inverse, pack, to_bytes, unpack
from .numbers import e4m3, halved_e8m0, int8, look_up, single

FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each e2m1 code."""


def integer_blocks(num_bits: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """`scale * (code - zero)`. The scale is a float32 whose lowest byte is given to the zero.

    That leaves it 16 significant bits, and so all of a float16's or a bfloat16's.
    """
    words = scales.float().view(torch.int32) + 128 & -256 | zeros
    return torch.cat((to_bytes(words), pack(codes, num_bits)), 1)


def decode_integers(num_bits: int, blocks: Tensor) -> Tensor:
    scales = single(F.pad(blocks[:, 1:4], (1, 0)))
    return unpack(blocks[:, 4:], num_bits).float().sub_(blocks[:, :1]).mul_(scales)


def encode_integers(num_bits: int, x: Tensor) -> Tensor:
    top, low, high = 2**num_bits - 1, x.amin(1, True).clamp(max=0), x.amax(1, True).clamp(min=0)
    scales = (high - low) / top
    zeros = (-low * inverse(scales)).round_()
    codes = (x * inverse(scales)).round_().add_(zeros).clamp_(0, top)
    return integer_blocks(num_bits, codes.byte(), scales, zeros.byte())


def fp8_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    """A float32 scale, and e4m3 values."""
    return torch.cat((to_bytes(scales.float()), codes), 1)


def decode_fp8(blocks: Tensor) -> Tensor:
    return e4m3(blocks[:, 4:]).mul_(single(blocks[:, :4]))


def encode_fp8(x: Tensor) -> Tensor:
    values, scales = fp8.quantize_rows(x)
    return fp8_blocks(values.view(torch.uint8), scales[:, None])


def mxfp4_blocks(codes: Tensor, exponents: Tensor) -> Tensor:
    """As in GGUF: an e8m0 scale, then 16 e2m1 values in the bytes' low halves, and 16 above."""
    return torch.cat((exponents, pack(codes, 4, 16)), 1)


def decode_mxfp4(blocks: Tensor) -> Tensor:
    return look_up(FP4, unpack(blocks[:, 1:], 4, 16)).mul_(halved_e8m0(blocks[:, :1]))


def encode_mxfp4(x: Tensor) -> Tensor:
    exponents = ((x.abs().amax(1, True).view(torch.int32) >> 23) - 2).clamp_(min=1).byte()
    return mxfp4_blocks(_nearest_e2m1(x / halved_e8m0(exponents) / 2), exponents)


def fp4_blocks(codes: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
    """NVFP4: a float32 factor, four e4m3 scales, and 16 e2m1 values for each."""
    return torch.cat((to_bytes(factors.float()), scales, pack(codes, 4)), 1)


def decode_fp4(blocks: Tensor) -> Tensor:
    factors, scales, codes = blocks.split([4, 4, 32], 1)
    return _scale_runs(FP4, codes, e4m3(scales) * single(factors) / 2)


def encode_fp4(x: Tensor) -> Tensor:
    runs = x.unflatten(1, (4, 16))
    scales, factors = fp8.quantize_rows(runs.abs().amax(2) / 6)
    codes = _nearest_e2m1(runs * inverse(scales.float() * factors[:, None])[..., None])
    return fp4_blocks(codes.flatten(1), scales.view(torch.uint8), factors[:, None])


def table_blocks(packed: Tensor, steps: Tensor, factors: Tensor) -> Tensor:
    """A float32 factor, 16 int8 scales, and for each 16 indices into a table, already `packed`."""
    return torch.cat((to_bytes(factors), to_bytes(steps.to(torch.int8)), packed), 1)


def decode_table(table: tuple[int, ...], blocks: Tensor) -> Tensor:
    factors, steps, codes = blocks.split([4, 16, 128], 1)
    return _scale_runs(table, codes, int8(steps) * single(factors))


def _scale_runs(table: tuple[int, ...], packed: Tensor, scales: Tensor) -> Tensor:
    return look_up(table, unpack(packed, 4).unflatten(1, (-1, 16))).mul_(scales[..., None])


def _nearest_e2m1(x: Tensor) -> Tensor:
    sizes = x.new_tensor(FP4[:8]) / 2
    codes = torch.bucketize(x.abs(), (sizes[1:] + sizes[:-1]) / 2, out_int32=True).byte()
    return codes | x.signbit().byte() << 3
