"""GGUF's blocks, repacked at load into aligned planes of 32-bit words, with nothing rounded.

In every format a weight is `factor * scale * (value - zero) - min_factor * min`. The planes go
by spans of 256 columns first, and then by rows, so what a matmul reads in one step lies together.
A word holds one column of several groups, the runs that share a scale, so its
fields all fall to the thread that feeds them to the matrix unit.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import BLOCK_FORMATS, Weight

from .chip import cdiv

SPAN = 256
ROW_UNIT = 128
"""Rows of zeros follow the last, so that a tile of up to this many needs no mask."""

_WEIGHTS_AT_ONCE = 2**25


class Coding(NamedTuple):
    group: int
    low_bits: int
    high_bits: int
    zero: int
    has_factors: bool = False


CODINGS = {
    "q8_0": Coding(32, 8, 0, 128),
    "q4_0": Coding(32, 4, 0, 8),
    "q5_0": Coding(32, 4, 1, 16),
    "q4_k": Coding(32, 4, 0, 0, has_factors=True),
    "q5_k": Coding(32, 4, 1, 0, has_factors=True),
    "q6_k": Coding(16, 4, 2, 32, has_factors=True),
}


class PackedWeight(NamedTuple):
    format: str
    num_rows: int
    width: int
    low: Tensor
    """[num_spans, height, num_words] The low bits of each value."""
    high: Tensor | None
    scales: Tensor
    """[num_spans, num_pairs, height, 2] Eight float16. Or, with factors: eight bytes of scales
    and eight of mins, or 16 of scales plus 128, and then the two factors as float16."""

    @property
    def is_ragged(self) -> bool:
        return self.width % SPAN != 0

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor]:
        return self.low, self.high, self.scales


def repack(weight: Weight) -> PackedWeight:
    data, block, coding = weight.data, BLOCK_FORMATS[weight.format], CODINGS[weight.format]
    num_rows, row_bytes = data.shape
    width = row_bytes // block.num_bytes * block.num_values
    num_spans, height = cdiv(width, SPAN), cdiv(num_rows, 16) * 16 + ROW_UNIT
    low, high = data.new_zeros((num_spans, height, 8 * coding.low_bits), dtype=torch.int32), None
    if coding.high_bits:
        word = torch.uint8 if coding.high_bits == 1 else torch.int32
        high = data.new_zeros((num_spans, height, coding.group), dtype=word)
    scales = low.new_zeros((num_spans, 2 + coding.has_factors, height, 2))

    span_bytes, at_once = SPAN // block.num_values * block.num_bytes, cdiv(_WEIGHTS_AT_ONCE, width)
    for start in range(0, 0 if data.is_meta else num_rows, at_once):
        rows = F.pad(data[start : start + at_once], (0, -row_bytes % span_bytes))
        parts = _repack_blocks(rows.view(-1, block.num_bytes), weight.format)
        for plane, part in zip((low, high, scales.transpose(1, 2)), parts, strict=True):
            if plane is not None and part is not None:
                words = part.contiguous().view(len(rows), num_spans, -1).view(plane.dtype)
                target = plane[:, start : start + len(rows)].transpose(0, 1)
                target.copy_(words.view(target.shape))
    return PackedWeight(weight.format, num_rows, width, low, high, scales)


def _repack_blocks(blocks: Tensor, format: str) -> list[Tensor | None]:
    """The bytes of each plane."""
    if format.endswith("_0"):
        values = _plain_values(blocks[:, 2:], format)
        scales = blocks[:, :2]
    elif format == "q6_k":
        values = _split(blocks[:, :128], 4, run=64) | _split(blocks[:, 128:192], 2, run=32) << 4
        scales = F.pad(torch.cat((blocks[:, 192:208] ^ 128, blocks[:, 208:]), dim=1), (0, 6))
    else:
        values = _split(blocks[:, -128:], 4, run=32)
        if format == "q5_k":
            values |= _split(blocks[:, 16:48], 1, run=32) << 4
        # Four scales and four mins have a byte each, whose spare bits complete the other eight.
        first, last = blocks[:, 4:12], _split(blocks[:, 12:16], 4, run=4)
        halves = [each.view(-1, 2, 4) for each in (first & 63, last | first >> 6 << 4)]
        scales = torch.cat(
            (torch.cat(halves, dim=2).flatten(1), F.pad(blocks[:, :4], (0, 4))), dim=1
        )
    group, low_bits, high_bits, *_ = CODINGS[format]
    high = None
    if high_bits:
        high = _pack((values >> low_bits).reshape(-1, SPAN // group, group), high_bits)
    low = _pack((values & 2**low_bits - 1).reshape(-1, 32 // low_bits, group), low_bits)
    return [low, high, scales]


def _plain_values(data: Tensor, format: str) -> Tensor:
    if format == "q8_0":
        return data ^ 128
    values = _split(data[:, -16:], 4, run=16)
    return values | _split(data[:, :4], 1, run=1) << 4 if format == "q5_0" else values


def _split(data: Tensor, bits: int, *, run: int) -> Tensor:
    """GGUF's order: the lowest field of each byte in a run, then the next field of each."""
    runs = data.unflatten(1, (-1, run))
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)


def _pack(numbers: Tensor, bits: int) -> Tensor:
    """From [num_tiles, num_fields, group] to the bytes of [num_tiles, group] words."""
    data, *others = numbers.unflatten(1, (-1, 8 // bits)).unbind(2)
    for index, field in enumerate(others, 1):
        data = data | field << index * bits
    return data.transpose(1, 2)
