"""The quantised formats. In each a row is a run of blocks, and a block holds its own scales.

So to cut, join or reorder matrices is to move bytes, whatever their format. Zero bytes are zeros.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..buffers import HOST
from . import ggml, grouped

_HOST_CHUNK_VALUES, _DEVICE_CHUNK_VALUES = 2**19, 2**23


@dataclass(frozen=True)
class WeightFormat:
    """A kind of block. The docstrings in the module of its `decode` give its layout.

    Attributes:
        decode: From [num_blocks, num_bytes] uint8 to the blocks' values in float32, in their order.
            For those in `WEIGHT_FORMATS` it is a pure function of static shapes, which a compiler
            can trace. Those also take the bytes widened to int32, and then use only arithmetic in
            int32 and float32. A kernel may round its other operand to 8 bits.
        encode: From [num_blocks, num_values] float32 to the nearest blocks, if Ferrule can.
        table: If its codes are not integers or e4m3, the integers that they are in proportion to.
    """

    num_values: int
    num_bytes: int
    decode: Callable[[Tensor], Tensor]
    encode: Callable[[Tensor], Tensor] | None = None
    table: tuple[int, ...] = ()

    def row_bytes(self, width: int) -> int:
        return width // self.num_values * self.num_bytes

    def width(self, row_bytes: int) -> int:
        return row_bytes // self.num_bytes * self.num_values


def _integers(num_bits: int, group: int) -> WeightFormat:
    decode, encode = grouped.decode_integers, grouped.encode_integers
    num_bytes = 4 + group * num_bits // 8
    return WeightFormat(group, num_bytes, partial(decode, num_bits), partial(encode, num_bits))


def _table(*table: int) -> WeightFormat:
    return WeightFormat(256, 148, partial(grouped.decode_table, table), table=table)


def _signed_table(*sizes: int) -> WeightFormat:
    return _table(*sizes, *(-size for size in sizes))


WEIGHT_FORMATS: dict[str, WeightFormat] = {
    # As in a GGUF file.
    "q8_0": WeightFormat(32, 34, ggml.decode_q8_0, ggml.encode_q8_0),
    "q4_0": WeightFormat(32, 18, ggml.decode_q4_0, ggml.encode_q4_0),
    "q5_0": WeightFormat(32, 22, ggml.decode_q5_0),
    "q4_k": WeightFormat(256, 144, ggml.decode_q4_k),
    "q5_k": WeightFormat(256, 176, ggml.decode_q5_k),
    "q6_k": WeightFormat(256, 210, ggml.decode_q6_k),
    "q2_k": WeightFormat(256, 84, ggml.decode_q2_k),
    "q3_k": WeightFormat(256, 110, ggml.decode_q3_k),
    "iq4_nl": WeightFormat(32, 18, ggml.decode_iq4_nl, table=ggml.IQ4),
    "mxfp4": WeightFormat(32, 17, grouped.decode_mxfp4, grouped.encode_mxfp4, grouped.FP4),
    # For GPTQ, AWQ, compressed-tensors, FP8 and NVFP4. A larger group repeats its scale.
    "int4_g128": _integers(4, 128),
    "int4_g32": _integers(4, 32),
    "int8_g128": _integers(8, 128),
    "int8_g32": _integers(8, 32),
    "fp8_g128": WeightFormat(128, 132, grouped.decode_fp8, grouped.encode_fp8),
    "fp8_g32": WeightFormat(32, 36, grouped.decode_fp8, grouped.encode_fp8),
    "fp4_g16": WeightFormat(64, 40, grouped.decode_fp4, grouped.encode_fp4, grouped.FP4),
    # For GGUF's IQ types, each of which has at most 16 values.
    "table_iq2": _signed_table(8, 25, 43, 1, 7, 9, 0, 0),  # and IQ1's, in eighths
    "table_iq3_xxs": _signed_table(4, 12, 20, 28, 36, 44, 52, 62),
    "table_iq3_s": _signed_table(*range(1, 16, 2)),
    "table_iq4": _table(*ggml.IQ4),
}
"""Those that a backend may list in `weight_formats`, beside "dense" and "fp8"."""


class BlockFormat(NamedTuple):
    num_values: int
    num_bytes: int


BLOCK_FORMATS: dict[str, BlockFormat] = {
    name: BlockFormat(WEIGHT_FORMATS[name].num_values, WEIGHT_FORMATS[name].num_bytes)
    for name in ("q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k")
}
"""The commonest of GGUF's. Later releases add to `WEIGHT_FORMATS`, and never to these."""


def weight_format(name: str) -> WeightFormat:
    """Also of any other type that a GGUF file may hold."""
    if name in WEIGHT_FORMATS:
        return WEIGHT_FORMATS[name]
    import gguf

    num_values, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    return WeightFormat(num_values, num_bytes, partial(ggml.decode_with_gguf, name))


def dequantize(data: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """[num_rows, row_bytes] uint8 to [num_rows, width], on the same device."""
    format = weight_format(name)
    width = format.width(data.shape[1])
    result = data.new_empty((len(data), width), dtype=dtype)
    for rows in chunks(len(data), width, data.device):
        result[rows] = format.decode(data[rows].reshape(-1, format.num_bytes)).view(-1, width)
    return result


def quantize(x: Tensor, name: str) -> Tensor:
    """[num_rows, width] to [num_rows, row_bytes] uint8, on the same device."""
    format, (num_rows, width) = WEIGHT_FORMATS[name], x.shape
    assert format.encode
    result = x.new_empty((num_rows, format.row_bytes(width)), dtype=torch.uint8)
    for rows in chunks(num_rows, width, x.device):
        blocks = format.encode(x[rows].float().reshape(-1, format.num_values))
        result[rows] = blocks.view(-1, result.shape[1])
    return result


def chunks(num_rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows that bound the scratch memory: to the host's cache, or to little of a device."""
    step = max((_HOST_CHUNK_VALUES if device == HOST else _DEVICE_CHUNK_VALUES) // width, 1)
    return (slice(start, min(start + step, num_rows)) for start in range(0, num_rows, step))
