"""From bytes and codes, [num_blocks, size], to the numbers that they stand for, in float32.

Given uint8, each function takes the host's short cuts. Given the same bytes widened to int32, it
gets the same numbers by int32 and float32 arithmetic alone. That is for chips that cannot read a
tensor as another dtype, have no e4m3 or one that ends at 240, and gather slowly.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .bits import from_bytes


def int8(data: Tensor) -> Tensor:
    if data.dtype == torch.uint8:
        return data.view(torch.int8).float()
    return (data ^ 128).float() - 128


def half(pair: Tensor) -> Tensor:
    """One little-endian float16 in each row."""
    if pair.dtype == torch.uint8:
        return from_bytes(pair, torch.float16).float()
    low, high = pair.split(1, 1)
    return _ieee(high >= 128, high >> 2 & 31, (high & 3) << 8 | low, 5, 10)


def single(data: Tensor) -> Tensor:
    """One little-endian float32 in each row."""
    if data.dtype == torch.uint8:
        return from_bytes(data, torch.float32)
    first, second, third, last = data.split(1, 1)
    fraction = (third & 127) << 16 | second << 8 | first
    return _ieee(last >= 128, (last & 127) << 1 | third >> 7, fraction, 8, 23)


def e4m3(codes: Tensor) -> Tensor:
    """Neither way needs an FP8 type."""
    if codes.dtype == torch.uint8:
        halves = codes.view(torch.int8).short() << 7 & ~0x4000
        return halves.view(torch.float16).float().mul_(256)
    exponents = codes >> 3 & 15
    sizes = torch.bitwise_left_shift(_significand(exponents, codes & 7, 3), exponents).float()
    return sizes * torch.where(codes >= 128, -(2**-10), 2**-10)


def halved_e8m0(codes: Tensor) -> Tensor:
    """Half of each, to go with `FP4`. The two least are subnormal."""
    if codes.dtype == torch.uint8:
        codes = codes.int()
        return torch.where(codes < 2, codes + 1 << 21, codes - 1 << 23).view(torch.float32)
    return _power_of_two(codes, 8)


def look_up(table: tuple[int, ...], codes: Tensor) -> Tensor:
    """The table has 16 entries, and the codes any shape."""
    if codes.dtype == torch.uint8:
        values = torch.tensor(table, dtype=torch.float32, device=codes.device)
        return values.index_select(0, codes.flatten().int()).view(codes.shape)
    return _choose(table, [codes & bit != 0 for bit in (1, 2, 4, 8)])


def _choose(table: Sequence[int], bits: Sequence[Tensor]) -> Tensor:
    """The entry whose index has these bits, the lowest first."""
    lowest, *others = bits
    if not others:
        return torch.where(lowest, float(table[1]), float(table[0]))
    return torch.where(lowest, _choose(table[1::2], others), _choose(table[::2], others))


def _ieee(
    is_negative: Tensor, exponent: Tensor, fraction: Tensor, exponent_bits: int, fraction_bits: int
) -> Tensor:
    """A NaN becomes an infinity, which spoils a matmul's result no less."""
    significand = _significand(exponent, fraction, fraction_bits).float() * 2 ** (1 - fraction_bits)
    size = significand * _power_of_two(exponent, exponent_bits)
    size = torch.where(exponent == 2**exponent_bits - 1, math.inf, size)
    return torch.where(is_negative, -size, size)


def _significand(exponent: Tensor, fraction: Tensor, fraction_bits: int) -> Tensor:
    """A subnormal's is doubled, so that its exponent of 0 needs no rule of its own."""
    return torch.where(exponent == 0, fraction << 1, fraction | 1 << fraction_bits)


def _power_of_two(code: Tensor, num_bits: int) -> Tensor:
    """`2 ** (code - 2 ** (num_bits - 1))`, a bit at a time, since a chip's `exp2` may be inexact.

    All the factors lead away from 1, so none overflows on the way.
    """
    is_large = code >= 2 ** (num_bits - 1)
    steps = torch.where(is_large, code, code ^ 2**num_bits - 1)
    power, factor = torch.where(is_large, 1.0, 0.5), torch.where(is_large, 2.0, 0.5)
    for index in range(num_bits - 1):
        factor = factor * factor if index else factor
        power = torch.where(steps & 1 << index != 0, power * factor, power)
    return power
