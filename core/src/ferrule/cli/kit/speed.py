"""A backend's kernels against its chip's limit, on one well-known shape."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ferrule.api.engine_args import EngineArgs, worker_config
from ferrule.models.config import ModelConfig
from ferrule.worker.explain import explain
from ferrule.worker.resolve import model_choices

from ..bench.shapes import ALL_SHAPES
from ..explain.report import profile

_SHAPE = "llama-3.2-1b"
_CUT = {"num_hidden_layers": 4, "vocab_size": 32_000}  # so that it fits any chip
_CONTEXT_LEN = 512
_DEVICE_MEMORY = 32 * 2**30


def speed_section(name: str, backend_options: Mapping[str, Any]) -> str:
    engine_args = EngineArgs(
        _SHAPE, device=name, backend_options=dict(backend_options), max_model_len=_CONTEXT_LEN
    )
    config = worker_config(engine_args)
    choices = replace(model_choices(config), source=None)
    model = ModelConfig(_SHAPE, {**ALL_SHAPES[_SHAPE], **_CUT}, choices)
    (rank,) = explain(config, model, _DEVICE_MEMORY, 1, _CONTEXT_LEN, profiles=True)
    sizes = f"{_CUT['num_hidden_layers']} layers and a vocabulary of {_CUT['vocab_size']:,}"
    return f"The shape is {_SHAPE}'s, with {sizes}.\n\n```text\n{profile(rank)}\n```"
