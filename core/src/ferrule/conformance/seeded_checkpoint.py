"""A checkpoint with any tensor that is asked for, in any format, the same on every device."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ferrule.backend import BLOCK_FORMATS, WEIGHT_FORMATS, Weight
from ferrule.backend.formats.blocks import dequantize, quantize
from ferrule.backend.formats.weight import rounded_weight
from ferrule.weights.checkpoint import ShapesOnly

_SCORES = torch.tensor([2.0, 1.5, 1.0, 0.2])
_SCORED = slice(len(_SCORES))
_EXACT = ("scored_embedding", "router", "mlp_gate")
# Where a block keeps its units, if not first, and the ratio that centres its values on zero.
_UNITS = {
    "q2_k": {80: 1.0, 82: 1.5},
    "q3_k": {108: 1.0},
    "q4_k": {0: 1.0, 2: 7.5},
    "q5_k": {0: 1.0, 2: 15.5},
    "q6_k": {208: 1.0},
}


class SeededCheckpoint(ShapesOnly):
    """Rows of an "embedding" have a spread of 1, and any other matrix keeps its input's.

    Rounding must never send a token to another expert. So the first channels of a
    "scored_embedding" are far apart, a "router" reads them alone, an "out" matrix never writes to
    them, and a norm's gain for them is 1.
    """

    def __init__(self, formats: Sequence[str] = ("dense",)) -> None:
        """Matrices take turns among `formats`."""
        self._formats, self._num_matrices = formats, 0

    def take(self, name: str, *shape: int) -> Tensor:
        if name.endswith("router_bias"):  # the last expert is always picked
            return torch.eye(*shape)[-1]
        if name.endswith("router_scales"):
            return exact(_SCORES)
        if name.endswith("row_gain"):
            return torch.full(shape, 0.625)
        noise = torch.randn(shape, generator=seeded(name))
        values = 1 + 0.5 * noise if name.endswith(".weight") else 0.25 * noise
        values[_SCORED] = float(name.endswith(".weight"))
        return exact(values)

    def take_matrix(self, name: str, num_rows: int, width: int) -> Weight:
        name = name.removesuffix(".weight")
        format = self._formats[self._num_matrices % len(self._formats)]
        self._num_matrices += 1
        is_table = name.endswith(("embedding", "head"))
        if name.endswith(_EXACT) or (format == "fp8" and is_table):
            format = "dense"
        return _matrix(name, num_rows, width, format)


def seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def exact(values: Tensor) -> Tensor:
    """The nearest values that every dtype holds."""
    return values.bfloat16().half().float()


@lru_cache(maxsize=64)
def _matrix(name: str, num_rows: int, width: int, format: str) -> Weight:
    if name.endswith("router"):
        return Weight(torch.eye(num_rows, width))
    generator, is_output = seeded(name), name.endswith(".out")
    spread = 1.0 if "embedding" in name else (1 + is_output) / width**0.5
    if format in WEIGHT_FORMATS:
        values = random_blocks(num_rows, width, format, spread, generator)
    else:
        values = exact(spread * torch.randn(num_rows, width, generator=generator))
    if is_output:
        values[_SCORED] = 0
    if name.endswith("scored_embedding"):
        values[:, _SCORED] = exact(_SCORES[values[:, _SCORED].argsort(dim=1)])
    return rounded_weight(values, format) if format == "fp8" else Weight(values, format)


def random_blocks(
    num_rows: int, width: int, format: str, spread: float, generator: torch.Generator
) -> Tensor:
    """Random bytes, but for the units, which give the values that spread.

    A format whose scales are not all float16 units is rounded from random values, if it can be.
    """
    block = WEIGHT_FORMATS[format]
    if block.encode and format not in BLOCK_FORMATS:
        sizes = 0.5 + torch.rand(num_rows, width // 16, 1, generator=generator)
        values = spread * sizes * torch.randn(num_rows, width // 16, 16, generator=generator)
        return quantize(values.flatten(1), format)
    shape = (num_rows * width // block.num_values, block.num_bytes)
    dtype = torch.float32 if format.startswith("table_") else torch.float16
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    sizes = 0.5 + torch.rand(len(blocks), 1, generator=generator)

    def with_unit(unit: float) -> Tensor:
        for at, ratio in _UNITS.get(format, {0: 1.0}).items():
            blocks[:, at : at + dtype.itemsize] = (unit * ratio * sizes).to(dtype).view(torch.uint8)
        return blocks.view(num_rows, -1)

    return with_unit(spread / float(dequantize(with_unit(1)[:8], format, torch.float32).std()))
