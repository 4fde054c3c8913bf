"""GGUF's quantised formats: a row is a run of blocks, each with its values and their scales."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_VALUES = 2**19  # converted at a time, which bounds the scratch memory


class BlockFormat(NamedTuple):
    num_values: int
    num_bytes: int


BLOCK_FORMATS: dict[str, BlockFormat] = {
    "q8_0": BlockFormat(32, 34),
    "q4_0": BlockFormat(32, 18),
    "q5_0": BlockFormat(32, 22),
    "q4_k": BlockFormat(256, 144),
    "q5_k": BlockFormat(256, 176),
    "q6_k": BlockFormat(256, 210),
}
"""Those that a backend may list in `weight_formats`."""


def block_format(name: str) -> BlockFormat:
    """Of any type that a GGUF file may hold."""
    if name in BLOCK_FORMATS:
        return BLOCK_FORMATS[name]
    import gguf

    return BlockFormat(*gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]])


def dequantize(data: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """[num_rows, row_bytes] uint8 to [num_rows, width], on the same device."""
    num_values, num_bytes = block_format(name)
    decode = _DECODERS.get(name) or partial(_decode_with_gguf, name)
    result = data.new_empty((len(data), data.shape[1] // num_bytes * num_values), dtype=dtype)
    for rows in _chunks(*result.shape):
        result[rows] = decode(data[rows].reshape(-1, num_bytes)).view(-1, result.shape[1])
    return result


def quantize(x: Tensor, name: str) -> Tensor:
    """[num_rows, width] to [num_rows, row_bytes] uint8 of "q8_0" or "q4_0", on the same device."""
    num_values, num_bytes = BLOCK_FORMATS[name]
    result = x.new_empty((len(x), x.shape[1] // num_values * num_bytes), dtype=torch.uint8)
    for rows in _chunks(*x.shape):
        scales, values = _ENCODERS[name](x[rows].float().reshape(-1, num_values))
        blocks = result[rows].view(-1, num_bytes)
        blocks[:, :2], blocks[:, 2:] = scales.half().view(torch.uint8), values
    return result


def _chunks(num_rows: int, width: int) -> Iterator[slice]:
    step = max(_CHUNK_VALUES // width, 1)
    return (slice(start, start + step) for start in range(0, num_rows, step))


# Encoders take [num_blocks, 32] float32, and give each block's scale and the bytes after it.
# Their arithmetic is ggml's, step for step, so that the bytes are the same.


def _encode_q8_0(x: Tensor) -> tuple[Tensor, Tensor]:
    # On some devices, dividing by a plain number multiplies by its rounded inverse.
    scales = x.abs().amax(1, keepdim=True) / x.new_full((1, 1), 127)
    scaled = x * _inverse(scales)
    # Halves round away from zero. Adding the float just below 0.5 does that, and no more.
    rounded = scaled.add_(scaled.sign(), alpha=0.5 - 2**-25).to(torch.int8)
    return scales, rounded.view(torch.uint8)


def _encode_q4_0(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.gather(1, x.abs().argmax(1, keepdim=True)) / -8
    values = (x * _inverse(scales)).add_(8.5).to(torch.int8).clamp_(0, 15).view(torch.uint8)
    return scales, values[:, :16] | values[:, 16:] << 4


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, scales.reciprocal())


# Decoders take [num_blocks, num_bytes] uint8, and give the blocks' values in float32.


def _decode_q8_0(blocks: Tensor) -> Tensor:
    scale, values = blocks.split([2, 32], 1)
    return values.view(torch.int8).float().mul_(_half(scale))


def _decode_q4_0(blocks: Tensor) -> Tensor:
    scale, values = blocks.split([2, 16], 1)
    return _fields(values, 4, 16).float().sub_(8).mul_(_half(scale))


def _decode_q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = blocks.split([2, 4, 16], 1)
    values = _fields(low, 4, 16) | _fields(high, 1, 1) << 4
    return values.float().sub_(16).mul_(_half(scale))


def _decode_q4_k(blocks: Tensor) -> Tensor:
    head, values = blocks.split([16, 128], 1)
    return _scale_and_shift(head, _fields(values, 4, 32))


def _decode_q5_k(blocks: Tensor) -> Tensor:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _scale_and_shift(head, _fields(low, 4, 32) | _fields(high, 1, 32) << 4)


def _decode_q6_k(blocks: Tensor) -> Tensor:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 1)
    values = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    scales = _half(scale) * steps.view(torch.int8)
    return values.view(-1, 16, 16).float().sub_(32).mul_(scales[..., None])


def _scale_and_shift(head: Tensor, values: Tensor) -> Tensor:
    """Each of 8 groups has a scale and a shift, as 6-bit multiples of the block's two units.

    The first 4 of each have a byte. The others share one, and borrow the spare bits of those.
    """
    scale_unit, shift_unit, scales, shifts, shared = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat((scales & 63, shared & 15 | scales >> 6 << 4), 1) * _half(scale_unit)
    shifts = torch.cat((shifts & 63, shared >> 4 | shifts >> 6 << 4), 1) * _half(shift_unit)
    return values.view(-1, 8, 32).float().mul_(scales[..., None]).sub_(shifts[..., None])


def _fields(packed: Tensor, num_bits: int, run: int) -> Tensor:
    """A run of bytes holds that many values in its lowest bits, as many in the next, and so on."""
    runs = packed.contiguous().view(-1, run)
    planes = [runs >> shift & 2**num_bits - 1 for shift in range(0, 8, num_bits)]
    return torch.cat(planes, 1).view(len(packed), -1)


def _half(pairs: Tensor) -> Tensor:
    return pairs.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _decode_with_gguf(name: str, blocks: Tensor) -> Tensor:
    import gguf

    # As one row, since it works through a matrix a few rows at a time.
    row = blocks.reshape(1, -1).numpy(force=True)
    values = gguf.quants.dequantize(row, gguf.GGMLQuantizationType[name.upper()])
    return torch.from_numpy(values).to(blocks.device)


_ENCODERS = {"q8_0": _encode_q8_0, "q4_0": _encode_q4_0}
_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "q8_0": _decode_q8_0,
    "q4_0": _decode_q4_0,
    "q5_0": _decode_q5_0,
    "q4_k": _decode_q4_k,
    "q5_k": _decode_q5_k,
    "q6_k": _decode_q6_k,
}
