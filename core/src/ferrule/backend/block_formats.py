"""GGUF's quantised formats: a row is a run of blocks, each with its values and their scales."""

from typing import NamedTuple

import torch
from torch import Tensor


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
    import gguf

    kind = gguf.GGMLQuantizationType[name.upper()]
    values = gguf.quants.dequantize(data.contiguous().numpy(force=True), kind)
    return torch.from_numpy(values).to(data.device, dtype)


def quantize(x: Tensor, name: str) -> Tensor:
    """[num_rows, width] to [num_rows, row_bytes] uint8 of "q8_0" or "q4_0", on the same device."""
    import gguf

    kind = gguf.GGMLQuantizationType[name.upper()]
    return torch.from_numpy(gguf.quants.quantize(x.float().numpy(force=True), kind)).to(x.device)
