"""The core's sampling rule in one native call, a row to a thread."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Sampler, Samples, Sampling, SamplingStages, Setup

from . import _native

_SETTINGS = [field.name for field in fields(Sampling) if field.name != "stages"]


class CpuSampler(Sampler):
    def __init__(self, setup: Setup, machine: _native.Machine) -> None:
        super().__init__(setup)
        self._machine = machine

    def set_bias(
        self, row: int, token_ids: NDArray[np.int32], values: NDArray[np.float32], others: float
    ) -> None:
        bias = self.bias.numpy()[row]
        _fill(bias, others)
        bias[token_ids] = values

    def set_history(
        self, row: int, prompt_ids: NDArray[np.int32], output_ids: NDArray[np.int32]
    ) -> None:
        history = self.history.numpy()[row]
        _fill(history, 0)
        history[prompt_ids] = 1
        np.add.at(history, output_ids, 2)

    def resolve(self, token_ids: Tensor) -> Tensor:
        return token_ids if token_ids.numpy().min() >= 0 else super().resolve(token_ids)

    def sample(self, logits: Tensor, sampling: Sampling) -> Samples:
        num_seqs = logits.shape[0]
        width = self.setup.max_logprobs if SamplingStages.LOGPROBS in sampling.stages else 0
        results: dict[str, NDArray[np.generic]] = {
            "token_ids": np.empty(num_seqs, np.int32),
            "logprobs": np.zeros(num_seqs, np.float32),
            "ranks": np.zeros(num_seqs, np.int32),
            "top_ids": np.zeros((num_seqs, width), np.int32),
            "top_logprobs": np.zeros((num_seqs, width), np.float32),
        }
        _native.sample(
            self._machine,
            logits.float().contiguous().numpy(),
            last_token_ids=self.last_token_ids.numpy(),
            bias=self.bias.numpy(),
            history=self.history.numpy(),
            **{name: getattr(sampling, name).numpy() for name in _SETTINGS},
            **results,
        )
        return Samples(**{name: torch.from_numpy(array) for name, array in results.items()})


def _fill(row: NDArray[Any], value: float) -> None:
    """Zeros are not written over zeros, so pages that were never used still cost nothing."""
    row[slice(None) if value else row != 0] = value
