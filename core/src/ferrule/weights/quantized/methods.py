"""Which scheme a checkpoint has."""

from collections.abc import Callable, Mapping
from typing import Any

from ..source import ModelSource
from .compressed import CompressedTensors
from .floats import FP8, MicroscaledExperts, ModelOpt
from .gptq import AWQ, GPTQ
from .scheme import Scheme, Unreadable, setting

_MODELOPT_FILE = "hf_quant_config.json"
_METHODS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
    "fp8": FP8,
    "gptq": GPTQ,
    "modelopt": ModelOpt,
    "mxfp4": MicroscaledExperts,
}


def find_scheme(name: str, given: Any, source: ModelSource | None) -> Scheme | None:
    """`given` is the `quantization_config`. ModelOpt once kept it in a file of its own."""
    if not given and source and source.has_locally(_MODELOPT_FILE):
        given = {"quant_method": "modelopt"} | (source.json(_MODELOPT_FILE) or {})
    if not given:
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
