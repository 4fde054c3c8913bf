"""The blocks of GGUF files. An encoder's arithmetic is ggml's, so that the bytes are the same."""

import torch
from torch import Tensor

from .bits import inverse, pack, to_bytes, unpack
from .numbers import half, int8, look_up

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def encode_q8_0(x: Tensor) -> Tensor:
    # On some devices, dividing by a plain number multiplies by its rounded inverse.
    scales = x.abs().amax(1, keepdim=True) / x.new_full((1, 1), 127)
    scaled = x * inverse(scales)
    # Halves round away from zero. Adding the float just below 0.5 does that, and no more.
    rounded = scaled.add_(scaled.sign(), alpha=0.5 - 2**-25).to(torch.int8)
    return torch.cat((to_bytes(scales.half()), rounded.view(torch.uint8)), 1)


def encode_q4_0(x: Tensor) -> Tensor:
    scales = x.gather(1, x.abs().argmax(1, keepdim=True)) / -8
    codes = (x * inverse(scales)).add_(8.5).to(torch.int8).clamp_(0, 15).view(torch.uint8)
    return torch.cat((to_bytes(scales.half()), pack(codes, 4, 16)), 1)


def decode_q8_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 32], 1)
    return int8(codes).mul_(half(scale))


def decode_q4_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 16], 1)
    return unpack(codes, 4, 16).float().sub_(8).mul_(half(scale))


def decode_q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = blocks.split([2, 4, 16], 1)
    codes = unpack(low, 4, 16) | unpack(high, 1) << 4
    return codes.float().sub_(16).mul_(half(scale))


def decode_iq4_nl(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 16], 1)
    return look_up(IQ4, unpack(codes, 4, 16)).mul_(half(scale))


def decode_q2_k(blocks: Tensor) -> Tensor:
    steps, codes, scale_unit, shift_unit = blocks.split([16, 64, 2, 2], 1)
    scales, shifts = (steps & 15) * half(scale_unit), (steps >> 4) * half(shift_unit)
    values = unpack(codes, 2, 32).view(-1, 16, 16).float()
    return values.mul_(scales[..., None]).sub_(shifts[..., None])


def decode_q3_k(blocks: Tensor) -> Tensor:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], 1)
    codes = unpack(low, 2, 32) | unpack(high, 1, 32) << 2
    steps = (unpack(low_steps, 4, 8) | unpack(high_steps, 2, 4) << 4).float().sub_(32)
    return codes.view(-1, 16, 16).float().sub_(4).mul_((half(scale) * steps)[..., None])


def decode_q4_k(blocks: Tensor) -> Tensor:
    head, codes = blocks.split([16, 128], 1)
    return _scale_and_shift(head, unpack(codes, 4, 32))


def decode_q5_k(blocks: Tensor) -> Tensor:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _scale_and_shift(head, unpack(low, 4, 32) | unpack(high, 1, 32) << 4)


def decode_q6_k(blocks: Tensor) -> Tensor:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 1)
    codes = unpack(low, 4, 64) | unpack(high, 2, 32) << 4
    scales = half(scale) * int8(steps)
    return codes.view(-1, 16, 16).float().sub_(32).mul_(scales[..., None])


def decode_with_gguf(name: str, blocks: Tensor) -> Tensor:
    import gguf

    # As one row, since it works through a matrix a few rows at a time.
    row = blocks.reshape(1, -1).numpy(force=True)
    values = gguf.quants.dequantize(row, gguf.GGMLQuantizationType[name.upper()])
    return torch.from_numpy(values).to(blocks.device)


def _scale_and_shift(head: Tensor, codes: Tensor) -> Tensor:
    """Each of 8 groups has a scale and a shift, as 6-bit multiples of the block's two units.

    The first 4 of each have a byte. The others share one, and borrow the spare bits of those.
    """
    scale_unit, shift_unit, scales, shifts, shared = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat((scales & 63, shared & 15 | scales >> 6 << 4), 1) * half(scale_unit)
    shifts = torch.cat((shifts & 63, shared >> 4 | shifts >> 6 << 4), 1) * half(shift_unit)
    return codes.view(-1, 8, 32).float().mul_(scales[..., None]).sub_(shifts[..., None])
