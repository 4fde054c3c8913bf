"""GGUF's types that have no kernel of their own, moved with no loss into formats that have one."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backend import WEIGHT_FORMATS, Weight
from ferrule.backend.formats.bits import from_bytes, pack, to_bytes, unpack
from ferrule.backend.formats.blocks import weight_format
from ferrule.backend.formats.grouped import fp4_blocks, table_blocks
from ferrule.backend.formats.numbers import half


class Holder(NamedTuple):
    format: str
    transcode: Callable[[Tensor], Tensor]
    """From blocks to blocks of as many values."""


def transcode(weight: Weight) -> Weight:
    format, function = HOLDERS[weight.format]
    blocks = weight.data.reshape(-1, weight_format(weight.format).num_bytes)
    held = function(blocks)
    if weight.scales is not None:  # only NVFP4's, whose holder starts each block with a factor
        factors = weight.scales.to(held.device).repeat_interleave(len(held) // len(weight.data))
        held[:, :4] = to_bytes(factors[:, None])
    return Weight(held.view(len(weight.data), -1), format)


# Most IQ types give each 4 or 8 values an index into a grid of sizes, and a bit for each sign.


def _iq2_xxs(blocks: Tensor) -> Tensor:
    indices, words = blocks[:, 2:].unflatten(1, (-1, 2, 4)).unbind(2)
    signs, steps = _signs_and_steps(words.flatten(1))
    codes = _sizes("iq2_xxs", indices.flatten(1)) | signs
    return _with_odd_scales(codes, steps, half(blocks[:, :2]) / 8)


def _iq2_xs(blocks: Tensor) -> Tensor:
    scale, words, steps = blocks.split([2, 64, 8], 1)
    words = from_bytes(words, torch.int16)
    codes = _sizes("iq2_xs", words & 511) | _signs(words >> 9 & 127, num_bits=7)
    return _with_odd_scales(codes, unpack(steps, 4), half(scale) / 8)


def _iq2_s(blocks: Tensor) -> Tensor:
    scale, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], 1)
    codes = _sizes("iq2_s", low | unpack(high, 2).int() << 8) | _signs(signs)
    return _with_odd_scales(codes, unpack(steps, 4), half(scale) / 8)


def _iq3_xxs(blocks: Tensor) -> Tensor:
    scale, indices, words = blocks.split([2, 64, 32], 1)
    signs, steps = _signs_and_steps(words)
    return _with_odd_scales(_sizes("iq3_xxs", indices) | signs, steps, half(scale) / 4)


def _iq3_s(blocks: Tensor) -> Tensor:
    scale, low, high, signs, steps = blocks.split([2, 64, 8, 32, 4], 1)
    codes = _sizes("iq3_s", low | unpack(high, 1).int() << 8) | _signs(signs)
    return _with_odd_scales(codes, unpack(steps, 4), half(scale))


def _iq1_s(blocks: Tensor) -> Tensor:
    scale, low, words = blocks.split([2, 32, 16], 1)
    words = from_bytes(words, torch.int16)
    high = _four_fields(words, 3) | (words >> 12 & 8).repeat_interleave(4, 1)
    return _with_odd_scales(_sizes("iq1_s", low | high << 8), words >> 12 & 7, half(scale) / 8)


def _iq1_m(blocks: Tensor) -> Tensor:
    low, high, words = blocks.split([32, 16, 8], 1)
    codes, scale = _sizes("iq1_s", low | unpack(high, 4).int() << 8), pack(words[:, 1::2] >> 4, 4)
    return _with_odd_scales(codes, _four_fields(from_bytes(words, torch.int16), 3), half(scale) / 8)


def _iq4_xs(blocks: Tensor) -> Tensor:
    scale, high, low, codes = blocks.split([2, 2, 4, 128], 1)
    steps = (unpack(low, 4) | unpack(high, 2) << 4).view(torch.int8) - 32
    return table_blocks(pack(unpack(codes, 4, 16), 4), steps.repeat_interleave(2, 1), half(scale))


def _nvfp4(blocks: Tensor) -> Tensor:
    scales, codes = blocks.split([4, 32], 1)
    scales = torch.where(scales == 0x7F, 0, scales & 0x7F)  # unsigned, and with no NaN
    return fp4_blocks(unpack(codes, 4, 8), scales, torch.ones_like(scales[:, :1]))


def _tq2_0(blocks: Tensor) -> Tensor:
    """`scale * (code - 1)` is Q2_K with every scale and shift at one unit."""
    codes, scale = blocks.split([64, 2], 1)
    return torch.cat((torch.full_like(codes[:, :16], 0x11), codes, scale, scale), 1)


def _tq1_0(blocks: Tensor) -> Tensor:
    """A byte is a fraction with up to five digits in base 3."""
    *runs, scale = blocks.split([32, 16, 4, 2], 1)
    shifted = [run * 3**i for run, count in zip(runs, (5, 5, 4), strict=True) for i in range(count)]
    codes = (torch.cat(shifted, 1).short() * 3 >> 8).byte()
    return _tq2_0(torch.cat((pack(codes, 2, 32), scale), 1))


HOLDERS = {
    "iq1_s": Holder("table_iq2", _iq1_s),
    "iq1_m": Holder("table_iq2", _iq1_m),
    "iq2_xxs": Holder("table_iq2", _iq2_xxs),
    "iq2_xs": Holder("table_iq2", _iq2_xs),
    "iq2_s": Holder("table_iq2", _iq2_s),
    "iq3_xxs": Holder("table_iq3_xxs", _iq3_xxs),
    "iq3_s": Holder("table_iq3_s", _iq3_s),
    "iq4_xs": Holder("table_iq4", _iq4_xs),
    "nvfp4": Holder("fp4_g16", _nvfp4),
    "tq1_0": Holder("q2_k", _tq1_0),
    "tq2_0": Holder("q2_k", _tq2_0),
}


def _with_odd_scales(codes: Tensor, steps: Tensor, factors: Tensor) -> Tensor:
    return table_blocks(codes, (2 * steps + 1).repeat_interleave(16 // steps.shape[1], 1), factors)


def _signs_and_steps(data: Tensor) -> tuple[Tensor, Tensor]:
    words = from_bytes(data, torch.int32)
    return _signs(_four_fields(words, 7), num_bits=7), words >> 28 & 15


def _four_fields(words: Tensor, num_bits: int) -> Tensor:
    return torch.stack([words >> i * num_bits & 2**num_bits - 1 for i in range(4)], 2).flatten(1)


def _sizes(name: str, indices: Tensor) -> Tensor:
    return _gather(_grid(name), indices)


def _signs(bits: Tensor, num_bits: int = 8) -> Tensor:
    return _gather(_sign_codes(num_bits), bits)


def _gather(packed: Tensor, indices: Tensor) -> Tensor:
    """The rows of `packed`, side by side."""
    words = packed.view(torch.int32 if packed.shape[1] == 4 else torch.int16).to(indices.device)
    return to_bytes(words.flatten().index_select(0, indices.flatten().int()).view(indices.shape))


@cache
def _grid(name: str) -> Tensor:
    """The gguf package's, as packed indices into the holder's table."""
    import gguf

    kind = getattr(gguf.quants, name.upper())
    kind.init_grid()
    values = torch.tensor(kind.grid[0, 0])
    if name == "iq1_s":  # the index's top bit says which way its values are moved by an eighth
        values = torch.cat((8 * values + 1, 8 * values - 1))
    table = torch.tensor(WEIGHT_FORMATS[HOLDERS[name].format].table)
    return pack((values[..., None] == table).byte().argmax(2).byte(), 4)


@cache
def _sign_codes(num_bits: int) -> Tensor:
    """With 7 bits, the eighth makes the count of minus signs even."""
    signs = unpack(torch.arange(2**num_bits).byte()[:, None], 1)
    if num_bits == 7:
        signs[:, 7] = signs.sum(1) % 2
    return pack(signs << 3, 4)
