"""compressed-tensors, which llm-compressor writes: groups of layers, each with its own coding."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .floats import MXFP4, NVFP4, read_fp4, read_fp8
from .gptq import column_groups
from .matrix import ALL, Coding, Field, Kind, QuantizedMatrix, constant
from .scheme import (
    Layer,
    Scheme,
    Unreadable,
    block_size,
    group_size,
    patterns,
    section,
    setting,
    spellings,
)


class CompressedTensors(Scheme):
    parts = (
        *("weight", "weight_packed", "weight_scale", "weight_zero_point"),
        *("weight_global_scale", "weight_g_idx", "weight_shape"),
    )
    reaches_head = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise Unreadable("a transform_config")
        if section(config, "sparsity_config").get("format") not in (None, "dense"):
            raise Unreadable("compressed sparsity")
        groups = section(config, "config_groups")
        self._groups = [
            (patterns(group, "targets"), _coding(group))
            for group in (section(groups, name) for name in groups)
            if group.get("weights")
        ]
        if not self._groups and not config.get("kv_cache_scheme"):
            raise Unreadable("no config_groups")
        self.ignored = patterns(config, "ignore")

    def coding(self, name: str) -> Coding:
        if coding := self._targeted(name) or next((coding for _, coding in self._groups), None):
            return coding
        raise Unreadable(f"{name} is quantised, and the config has no config_groups")

    def expected_coding(self, name: str) -> Coding | None:
        return self._targeted(name) and super().expected_coding(name)

    def read(self, layer: Layer) -> QuantizedMatrix:
        coding = self.coding(layer.name)
        if coding.kind == "fp8":
            return read_fp8(layer, coding, "weight_scale")
        if coding.kind == "mxfp4":
            return read_fp4(layer, coding, "weight_packed")
        if coding.kind == "nvfp4":
            divisor = layer.scales("weight_global_scale", (ALL, ALL))
            factors = replace(divisor, data=divisor.data.float().reciprocal())
            return read_fp4(layer, coding, "weight_packed", factors)
        return _read_integers(layer, coding)

    def _targeted(self, name: str) -> Coding | None:
        """A target is a module's name, a regular expression, or last of all a class."""
        for each in spellings(name):
            for targets, coding in self._groups:
                if each in targets:
                    return coding
            for targets, coding in self._groups:
                if any(x.startswith("re:") and re.match(x[3:], each) for x in targets):
                    return coding
        return next((x for targets, x in self._groups if "Linear" in targets or not targets), None)


def _read_integers(layer: Layer, coding: Coding) -> QuantizedMatrix:
    """They are signed as int8, and packed ones have half their range added."""
    bits, covers = coding.num_bits, coding.covers
    middle, is_packed = 2 ** (bits - 1), "weight_packed" in layer.parts
    layer.check_divides("weight_scale", covers[1])
    if is_packed:
        shape = layer.num_rows, -(-layer.width * bits // 32)
        codes = Field(layer.tensor("weight_packed", [torch.int32], *shape), num_bits=bits)
    else:
        data = layer.tensor("weight", [torch.int8], layer.num_rows, layer.width)
        codes = Field(data, offset=middle)

    stored_zeros = layer.parts.get("weight_zero_point")
    if stored_zeros is None and not coding.has_zeros:
        zeros = constant(middle, torch.uint8)
    elif stored_zeros is not None and stored_zeros.dtype == torch.int32:
        shape = -(-layer.num_rows * bits // 32), layer.grid(covers)[1]
        data = layer.tensor("weight_zero_point", [torch.int32], *shape)
        zeros = Field(data, covers, bits, packs_rows=True)
    else:
        zeros = replace(layer.scales("weight_zero_point", covers, [torch.int8]), offset=middle)
    scales, groups = (
        layer.scales("weight_scale", covers),
        column_groups(layer, "weight_g_idx", coding),
    )
    return layer.matrix(coding, codes, scales, zeros=zeros, groups=groups)


def _coding(group: Mapping[str, Any]) -> Coding:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    is_float = setting(weights, "type", ("int", "float"), "int") == "float"
    bits = setting(weights, "num_bits", (4, 8), 8)
    match setting(weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block")):
        case "tensor":
            covers = ALL, ALL
        case "channel":
            covers = 1, ALL
        case "block":
            covers = block_size(weights, "block_structure")
        case _:
            covers = 1, group_size(weights)
    if is_float:
        setting(weights, "symmetric", [True], True)
    if is_float and bits == 4:
        return NVFP4 if setting(weights, "group_size", (16, 32)) == 16 else MXFP4
    kind: Kind = "fp8" if is_float else "int4" if bits == 4 else "int8"
    return Coding(
        kind,
        covers,
        has_zeros=not weights.get("symmetric", True),
        is_ordered=weights.get("actorder") in ("group", "dynamic", True),
        rounds_inputs=(inputs.get("type"), inputs.get("num_bits")) == ("float", 8),
    )
