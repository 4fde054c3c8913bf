"""Quantised blocks, repacked at load into aligned planes of 32-bit words, with nothing rounded.

In every format a weight is `gain * (value - zero) - min`, and its value is an integer, an entry of
a table, or a small float. The planes go by spans of 256 columns first, and then by rows, so what a
matmul reads in one step lies together. A word holds one column of several groups, the runs that
share a scale, so its fields all fall to the thread that feeds them to the matrix unit.
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import WEIGHT_FORMATS, Weight

from .chip import cdiv

SPAN = 256
ROW_UNIT = 128
"""Rows of zeros follow the last, so that a tile of up to this many needs no mask."""

_WEIGHTS_AT_ONCE = 2**25
_WORDS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


class Coding(NamedTuple):
    """How a format lies in the planes.

    Attributes:
        scaling: What the `num_pairs` pairs of words hold, for a span of a row.
            "halves": a float16 for each group.
            "factors": eight bytes of scales and eight of mins, or with a `zero` 16 of scales plus
                128. Then the factors of each, as float16, or with a `table` one as float32.
            "nibbles": the same, with a scale and a min in each of 16 bytes.
            "words": a float32 for each block, whose lowest byte is the zero of any integers.
            "exponents": an e8m0 for each group.
            "e4m3": in each pair, a float32 factor and the scales of four groups.
        exponent_bits: Of a value that is a float.
    """

    group: int
    low_bits: int
    high_bits: int = 0
    zero: int = 0
    scaling: Literal["halves", "factors", "nibbles", "words", "exponents", "e4m3"] = "halves"
    num_pairs: int = 2
    exponent_bits: int = 0
    table: tuple[int, ...] = ()


CODINGS = {
    "q8_0": Coding(32, 8, 0, 128),
    "q4_0": Coding(32, 4, 0, 8),
    "q5_0": Coding(32, 4, 1, 16),
    "q4_k": Coding(32, 4, 0, 0, "factors", 3),
    "q5_k": Coding(32, 4, 1, 0, "factors", 3),
    "q6_k": Coding(16, 4, 2, 32, "factors", 3),
    "q2_k": Coding(16, 2, 0, 0, "nibbles", 3),
    "q3_k": Coding(16, 2, 1, 4, "factors", 3),
    "iq4_nl": Coding(32, 4, 0, 128, table=WEIGHT_FORMATS["iq4_nl"].table),
    "mxfp4": Coding(32, 4, scaling="exponents", num_pairs=1, exponent_bits=2),
    "int4_g128": Coding(32, 4, scaling="words", num_pairs=1),
    "int4_g32": Coding(32, 4, scaling="words", num_pairs=4),
    "int8_g128": Coding(32, 8, scaling="words", num_pairs=1),
    "int8_g32": Coding(32, 8, scaling="words", num_pairs=4),
    "fp8_g128": Coding(32, 8, scaling="words", num_pairs=1, exponent_bits=4),
    "fp8_g32": Coding(32, 8, scaling="words", num_pairs=4, exponent_bits=4),
    "fp4_g16": Coding(16, 4, scaling="e4m3", num_pairs=4, exponent_bits=2),
    **{
        name: Coding(16, 4, 0, 128, "factors", 3, table=format.table)
        for name, format in WEIGHT_FORMATS.items()
        if name.startswith("table_")
    },
}


class PackedWeight(NamedTuple):
    format: str
    num_rows: int
    width: int
    low: Tensor
    """[num_spans, height, num_words] The low bits of each value."""
    high: Tensor | None
    scales: Tensor
    """[num_spans, num_pairs, height, 2] As `Coding.scaling` says."""

    @property
    def is_ragged(self) -> bool:
        return self.width % SPAN != 0

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor]:
        return self.low, self.high, self.scales


def repack(weight: Weight) -> PackedWeight:
    data, block, coding = weight.data, WEIGHT_FORMATS[weight.format], CODINGS[weight.format]
    num_rows, row_bytes = data.shape
    width = row_bytes // block.num_bytes * block.num_values
    num_spans, height = cdiv(width, SPAN), cdiv(num_rows, 16) * 16 + ROW_UNIT
    low, high = data.new_zeros((num_spans, height, 8 * coding.low_bits), dtype=torch.int32), None
    if coding.high_bits:
        word = _WORDS[SPAN // coding.group * coding.high_bits]
        high = data.new_zeros((num_spans, height, coding.group), dtype=word)
    scales = low.new_zeros((num_spans, coding.num_pairs, height, 2))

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
    group, low_bits, high_bits, *_ = CODINGS[format]
    values, scales = _values_and_scales(blocks, format)
    high = None
    if high_bits:
        high = _pack((values >> low_bits).reshape(-1, SPAN // group, group), high_bits)
    low = _pack((values & 2**low_bits - 1).reshape(-1, 32 // low_bits, group), low_bits)
    return [low, high, scales]


def _values_and_scales(blocks: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Each block's values, a byte each, and its share of the plane of scales."""
    match format:
        case "q8_0":
            return blocks[:, 2:] ^ 128, blocks[:, :2]
        case "q4_0" | "iq4_nl" | "mxfp4":
            return _split(blocks[:, -16:], 4, run=16), blocks[:, :-16]
        case "q5_0":
            scale, high, low = blocks.split([2, 4, 16], 1)
            return _split(low, 4, run=16) | _split(high, 1, run=1) << 4, scale
        case "q2_k":
            steps, values, factors = blocks.split([16, 64, 4], 1)
            return _split(values, 2, run=32), _with_factors(steps, factors)
        case "q3_k":
            high, low, low_steps, high_steps, factor = blocks.split([32, 64, 8, 4, 2], 1)
            steps = _split(low_steps, 4, run=8) | _split(high_steps, 2, run=4) << 4
            values = _split(low, 2, run=32) | _split(high, 1, run=32) << 2
            return values, _with_factors(steps + (128 - 32), factor)
        case "q4_k" | "q5_k":
            values = _split(blocks[:, -128:], 4, run=32)
            if format == "q5_k":
                values |= _split(blocks[:, 16:48], 1, run=32) << 4
            # Four scales and four mins have a byte each, whose spare bits complete the other eight.
            first, last = blocks[:, 4:12], _split(blocks[:, 12:16], 4, run=4)
            halves = [each.view(-1, 2, 4) for each in (first & 63, last | first >> 6 << 4)]
            return values, _with_factors(torch.cat(halves, dim=2).flatten(1), blocks[:, :4])
        case "q6_k":
            low, high, steps, factor = blocks.split([128, 64, 16, 2], 1)
            values = _split(low, 4, run=64) | _split(high, 2, run=32) << 4
            return values, _with_factors(steps ^ 128, factor)
    coding = CODINGS[format]
    start = blocks.shape[1] - WEIGHT_FORMATS[format].num_values * coding.low_bits // 8
    scales = (
        _with_factors(blocks[:, 4:20] ^ 128, blocks[:, :4]) if coding.table else blocks[:, :start]
    )
    return _split(blocks[:, start:], coding.low_bits, run=1), scales


def _with_factors(steps: Tensor, factors: Tensor) -> Tensor:
    return torch.cat((steps, F.pad(factors, (0, 8 - factors.shape[1]))), dim=1)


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
