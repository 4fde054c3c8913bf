"""Saying why a model cannot run through transformers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..config import ModelConfig


class Unfit(Exception):
    """Its message ends the sentence "this model cannot run, because ..."."""


@contextmanager
def refusing(config: ModelConfig, doing: str) -> Iterator[None]:
    """The model's code may raise anything. It all becomes one error, which names the model."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        if not isinstance(error, Unfit):
            cause = f"{doing} failed ({type(error).__name__}: {cause})"
        raise ValueError(
            f"cannot run {config.name!r} (model_type={config.get('model_type')!r}) through "
            f"transformers: {cause}"
        ) from error
