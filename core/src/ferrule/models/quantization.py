"""Which quantised checkpoints can be read: FP8 in the compressed-tensors layout."""

from typing import Any

from .config import ModelConfig

FP8_LEFTOVERS = r".*\.(input_scale|[qkv]_scale)"
"""Calibrated scales. Each token is scaled by its own range instead, in the cache too."""


def is_fp8_checkpoint(config: ModelConfig) -> bool:
    """Raises for any other quantisation."""
    given = config.get("quantization_config")
    if given and (problem := _problem(given)):
        raise config.error(
            f"a quantization_config with {problem}, but only unquantised checkpoints are "
            "supported, and compressed-tensors ones in FP8 with a scale for each tensor or channel"
        )
    return bool(given)


def _problem(given: Any) -> str | None:
    if (method := _field(given, "quant_method")) != "compressed-tensors":
        return f"quant_method={method!r}"
    if _field(given, "transform_config"):
        return "a transform_config"
    if _field(given, "sparsity_config", "format") not in (None, "dense"):
        return "compressed sparsity"
    groups = _field(given, "config_groups")
    if not groups or not isinstance(groups, dict):
        return "no config_groups"
    for group in groups.values():
        for part in ("weights", "input_activations"):
            if (_field(group, part, "type"), _field(group, part, "num_bits")) != ("float", 8):
                return f"{part} that are not 8-bit floats"
        if (strategy := _field(group, "weights", "strategy")) not in ("tensor", "channel"):
            return f"strategy={strategy!r}"
    return None


def _field(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
