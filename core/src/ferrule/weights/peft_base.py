"""Telling whether an adapter was trained on the model that is running."""

import re

import numpy as np
from numpy.typing import NDArray

from .source import ModelSource

# What a repacked or quantised copy adds to a model's name.
_FORMAT_WORDS = re.compile(
    r"meta|hf|unsloth|bnb|gguf|dynamic|\d+bit|b?fp?\d+|i?q\d|[ksml]|xl|[01]"
    r"|awq|gptq|quantized|int[48]|w[48]a(8|16)|(mx|nv)fp4"
)
_QUANTISED_ERROR = 0.2  # of a row's norm; 4-bit formats lose about 0.1


def names_one_model(first: str, second: str) -> bool:
    """Whether two hub names or paths differ only in owner, folder or weight format."""
    return _words(first) == _words(second)


def _words(name: str) -> list[str]:
    name = re.sub(r"/snapshots/\w+/?$|/$", "", name.lower().replace("\\", "/"))
    words = re.findall(r"[a-z0-9]+(?:\.\d+[a-z]*)?", re.split("/|--", name)[-1])
    return [word for word in words if not _FORMAT_WORDS.fullmatch(word)]


def holds_matrix(model: ModelSource, names: list[str], saved: NDArray[np.float32]) -> bool:
    """Whether the first of `names` in the model's checkpoint equals `saved`, but for rounding."""
    import torch  # few adapters save base weights, so a front end seldom pays for these imports

    from .checkpoint import open_checkpoint
    from .quantized.methods import find_scheme

    scheme = find_scheme(model.name, model.json("config.json") or {}, model)
    checkpoint = open_checkpoint(model, "auto", torch.get_default_device(), scheme)
    name = next(name for name in names if f"{name}.weight" in checkpoint)
    weight = checkpoint.take_matrix(f"{name}.weight", *saved.shape)
    own, theirs = weight.dequantized(torch.float32), torch.from_numpy(saved)
    if weight.format == "dense":
        return torch.allclose(own, theirs, rtol=2**-7, atol=2**-24)
    return bool(((own - theirs).norm(dim=1) <= _QUANTISED_ERROR * theirs.norm(dim=1) + 1e-4).all())
