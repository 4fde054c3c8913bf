"""GPTQ and AWQ: integers in int32 words, stored transposed, with a scale and a zero for a group."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .matrix import ALL, Coding, Field, QuantizedMatrix
from .scheme import (
    FLOATS,
    Layer,
    Scheme,
    group_size,
    patterns,
    regular_expression,
    section,
    setting,
    spellings,
)

_WORDS = (torch.int32,)


class GPTQ(Scheme):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        key = "checkpoint_format" if "checkpoint_format" in config else "format"
        self._zeros_lack_one = setting(config, key, ("gptq", "gptq_v2"), "gptq") == "gptq"
        self._is_symmetric = bool(config.get("sym"))
        setting(config, "is_marlin_format", [False], False)
        self._default, dynamic = _coding(config, (4, 8)), section(config, "dynamic")
        self._overrides = [
            (
                regular_expression(key.removeprefix("-:").removeprefix("+:")),
                None
                if key.startswith("-:")
                else _coding({**config, **section(dynamic, key)}, (4, 8)),
            )
            for key in dynamic
        ]
        self.ignored = patterns(config, "modules_to_not_convert")
        self.reaches_head = bool(config.get("lm_head"))

    def coding(self, name: str) -> Coding:
        return self._overridden(name) or self._default

    def expected_coding(self, name: str) -> Coding | None:
        return self._overridden(name) and super().expected_coding(name)

    def read(self, layer: Layer) -> QuantizedMatrix:
        coding = self.coding(layer.name)
        bits, group = coding.num_bits, coding.covers[1]
        num_rows, num_groups = layer.grid(coding.covers)
        if "g_idx" not in layer.parts:
            layer.check_divides("scales", group)
        codes = layer.tensor("qweight", _WORDS, -(-layer.width * bits // 32), num_rows)
        scales = layer.tensor("scales", FLOATS, num_groups, num_rows)
        zeros = layer.tensor("qzeros", _WORDS, num_groups, -(-num_rows * bits // 32))
        ones = (2**32 - 1) // (2**bits - 1)
        # The one was taken from whole words, so a zero of 0 borrows from the next.
        zeros, otherwise = (zeros + ones, zeros) if self._zeros_lack_one else (zeros, zeros + ones)
        if self._is_symmetric and (otherwise == ones * 2 ** (bits - 1) - 2**32).all():
            zeros = otherwise  # a mislabelled format, which runs wherever kernels assume the middle
        return layer.matrix(
            coding,
            Field(codes.T, num_bits=bits),
            Field(scales.T, coding.covers),
            zeros=Field(zeros.T, coding.covers, bits, packs_rows=True),
            groups=column_groups(layer, "g_idx", coding),
        )

    def _overridden(self, name: str) -> Coding | None:
        found = (new for x in spellings(name) for key, new in self._overrides if key.match(x))
        return next(found, self._default)


class AWQ(Scheme):
    """A symmetric one, whose `zero_point` is false, stores its zeros all the same."""

    parts = ("qweight", "qzeros", "scales")
    _LANES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds the even rows, and then the odd

    def __init__(self, config: Mapping[str, Any]) -> None:
        layout = config.get("version") or config.get("format") or "gemm"
        setting({"version": str(layout).lower()}, "version", ["gemm"])
        self._coding = _coding(config, [4])
        self.ignored = patterns(config, "modules_to_not_convert")
        self.reaches_head = bool(config.get("lm_head"))

    def coding(self, name: str) -> Coding:
        return self._coding

    def read(self, layer: Layer) -> QuantizedMatrix:
        covers = self._coding.covers
        layer.check_divides("scales", covers[1])
        (num_rows, num_groups), num_words = layer.grid(covers), -(-layer.num_rows // 8)
        codes = layer.tensor("qweight", _WORDS, layer.width, num_words)
        scales = layer.tensor("scales", FLOATS, num_groups, num_rows)
        zeros = layer.tensor("qzeros", _WORDS, num_groups, num_words)
        return layer.matrix(
            self._coding,
            Field(codes.T, (1, 1), 4, packs_rows=True, lanes=self._LANES),
            Field(scales.T, covers),
            zeros=Field(zeros.T, covers, 4, packs_rows=True, lanes=self._LANES),
        )


def column_groups(layer: Layer, part: str, coding: Coding) -> Tensor | None:
    """Each column's group, unless the groups are runs."""
    if part not in layer.parts and not coding.is_ordered:
        return None
    size = coding.covers[1]
    groups = layer.tensor(part, (torch.int32, torch.int64), layer.width).long()
    runs = torch.arange(layer.width) // size
    if torch.equal(groups, runs):
        return None
    if not torch.equal(groups.sort().values, runs):
        raise layer.error(part, f"does not put {min(size, layer.width)} columns in each group")
    return groups


def _coding(config: Mapping[str, Any], widths: tuple[int, ...] | list[int]) -> Coding:
    bits, size = setting(config, "bits", widths), group_size(config, 128)
    is_ordered = bool(config.get("desc_act")) and not config.get("static_groups") and size != ALL
    return Coding("int4" if bits == 4 else "int8", (1, size), has_zeros=True, is_ordered=is_ordered)
