"""FP8, MXFP4 and NVFP4, as transformers and ModelOpt save them."""

from collections.abc import Mapping
from typing import Any

import torch

from ferrule.backend.formats import fp8

from .matrix import ALL, BY_ROW, Coding, Field, QuantizedMatrix
from .scheme import Layer, Scheme, block_size, patterns, section, setting, spellings

MXFP4, NVFP4 = Coding("mxfp4", (1, 32)), Coding("nvfp4", (1, 16))
_BYTES = (torch.uint8,)


class FP8(Scheme):
    parts = ("weight", "weight_scale", "weight_scale_inv")

    def __init__(self, config: Mapping[str, Any]) -> None:
        setting(config, "fmt", ["e4m3"], "e4m3")
        self._coding = BY_ROW
        if config.get("weight_block_size"):
            self._coding = BY_ROW._replace(covers=block_size(config, "weight_block_size"))
        self.ignored = patterns(config, "modules_to_not_convert", "ignored_layers")

    def coding(self, name: str) -> Coding:
        return self._coding

    def read(self, layer: Layer) -> QuantizedMatrix:
        """Despite its name, `weight_scale_inv` multiplies."""
        usual = "weight_scale" if self._coding == BY_ROW else "weight_scale_inv"
        part = next((part for part in self.parts[1:] if part in layer.parts), usual)
        return read_fp8(layer, self._coding, part)


class MicroscaledExperts(Scheme):
    """gpt-oss's MXFP4. It has no other layout than [rows, groups, bytes]."""

    parts = ("weight_blocks", "weight_scales")

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.ignored = patterns(config, "modules_to_not_convert")

    def coding(self, name: str) -> Coding:
        return MXFP4

    def expected_coding(self, name: str) -> Coding | None:
        return super().expected_coding(name) if ".experts." in name else None

    def read(self, layer: Layer) -> QuantizedMatrix:
        layer.check_divides("weight_scales", 32)
        codes = layer.tensor("weight_blocks", _BYTES, *layer.grid(MXFP4.covers), 16)
        scales = layer.scales("weight_scales", MXFP4.covers, _BYTES)
        return layer.matrix(MXFP4, Field(codes.flatten(1), num_bits=4), scales)


class ModelOpt(Scheme):
    parts = ("weight", "weight_scale", "weight_scale_2")
    _CODINGS: Mapping[str, Coding] = {
        "FP8": BY_ROW,
        "FP8_PER_CHANNEL_PER_TOKEN": BY_ROW,
        "FP8_PB_WO": Coding("fp8", (128, 128)),
        "NVFP4": NVFP4,
        "W4A16_NVFP4": NVFP4,
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        config = section(config, "quantization") or config
        keys, layers = ("ignore", "exclude_modules"), section(config, "quantized_layers")
        self.ignored = patterns(config, *keys)
        # A config with no list of layers does not say, and ModelOpt's recipes spare the head.
        self.reaches_head = bool(layers) or any(config.get(key) is not None for key in keys)
        self._layers = {name: self._named(section(layers, name)) for name in layers}
        self._default = BY_ROW if self._layers else self._named(config)

    def coding(self, name: str) -> Coding:
        return self._listed(name) or self._default

    def expected_coding(self, name: str) -> Coding | None:
        return self._listed(name) if self._layers else super().expected_coding(name)

    def read(self, layer: Layer) -> QuantizedMatrix:
        coding = self.coding(layer.name)
        if coding.kind == "fp8":
            return read_fp8(layer, coding, "weight_scale")
        return read_fp4(layer, coding, "weight", layer.scales("weight_scale_2", (ALL, ALL)))

    def _listed(self, name: str) -> Coding | None:
        """Experts may be listed by the module that holds them all."""
        for each in spellings(name):
            while each and each not in self._layers:
                each = each.rpartition(".")[0]
            if each:
                return self._layers[each]
        return None

    def _named(self, config: Mapping[str, Any]) -> Coding:
        return self._CODINGS[setting(config, "quant_algo", self._CODINGS)]


def read_fp8(layer: Layer, coding: Coding, scale_part: str) -> QuantizedMatrix:
    """A scale for a row may be one for the whole tensor, and the reverse."""
    codes = layer.tensor("weight", [fp8.DTYPE], layer.num_rows, layer.width)
    covers = coding.covers
    if covers[1] == ALL and scale_part in layer.parts:
        covers = (ALL if layer.parts[scale_part].numel() == 1 else 1, ALL)
    return layer.matrix(coding, Field(codes), layer.scales(scale_part, covers))


def read_fp4(
    layer: Layer, coding: Coding, part: str, factors: Field | None = None
) -> QuantizedMatrix:
    layer.check_divides("weight_scale", coding.covers[1])
    codes = layer.tensor(part, _BYTES, layer.num_rows, layer.width // 2)
    scales = layer.scales("weight_scale", coding.covers, [fp8.DTYPE] if factors else _BYTES)
    return layer.matrix(coding, Field(codes, num_bits=4), scales, factors=factors)
