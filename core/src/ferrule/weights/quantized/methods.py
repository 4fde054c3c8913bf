"""Which scheme a checkpoint has."""

from collections.abc import Callable, Mapping
from typing import Any

from ..source import ModelSource
from .compressed import CompressedTensors
from .floats import FP8, MicroscaledExperts, ModelOpt
from .gptq import AWQ, GPTQ
from .scheme import Scheme, Unreadable, setting

# Writers once kept their settings beside config.json. For each file: its method, and a key in it.
_OWN_FILES = {
    "hf_quant_config.json": ("modelopt", "quantization"),
    "quantize_config.json": ("gptq", "bits"),
    "quant_config.json": ("awq", "w_bit"),
}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_METHODS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
    "fp8": FP8,
    "gptq": GPTQ,
    "modelopt": ModelOpt,
    "mxfp4": MicroscaledExperts,
}


def find_scheme(name: str, fields: Mapping[str, Any], source: ModelSource | None) -> Scheme | None:
    """`fields` are those of the model's config."""
    if not (given := find_settings(fields, source)):
        return None
    config = given if isinstance(given, dict) else {}
    default = "modelopt" if "quant_algo" in config else None
    try:
        return _METHODS[setting(config, "quant_method", _METHODS, default)](config)
    except Unreadable as problem:
        raise ValueError(
            f"the config of {name!r} has a quantization_config with {problem}; use a copy of the "
            "model in another format, or an unquantised one"
        ) from None


def find_settings(fields: Mapping[str, Any], source: ModelSource | None) -> Any:
    """The `quantization_config`, wherever it is kept. An unquantised model has None."""
    text = fields.get("text_config")
    for config in fields, text if isinstance(text, dict) else {}:
        if given := config.get("quantization_config") or config.get("compression_config"):
            return given
    for filename, (method, key) in _OWN_FILES.items():
        if source and source.has_locally(filename) and key in (own := source.json(filename) or {}):
            return {"quant_method": method} | {_OLD_KEYS.get(k, k): x for k, x in own.items()}
    return None
