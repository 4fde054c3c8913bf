"""The portable defaults, run under the rules of an accelerator with static shapes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Backend, Buffers, Graphs, Options, Sampler, Setup

from .graphs import Compiler, StrictGraphs
from .tracer import Tracer

Ints = NDArray[np.int32]


class StaticBackend(Backend):
    """It has no eager mode, so `enforce_eager` changes nothing."""

    device = torch.device("cpu")
    features = Backend.features | {"parallel", "lora", "weight_updates", "processed_logprobs"}
    features |= {"attention_sinks", "chunked_attention", "latent_attention"}
    features |= {"bidirectional_images"}
    max_num_batched_tokens = 128
    max_num_seqs = 32
    overlap = 1

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._compiler = Compiler()

    def buffers(self) -> Buffers:
        return _StrictBuffers(self.device)

    def graphs(self, setup: Setup) -> Graphs:
        return StrictGraphs(setup, self._compiler)

    def sampler(self, setup: Setup) -> Sampler:
        return _StrictSampler(setup, self._compiler)


class _StrictSampler(Sampler):
    """Every step begins in `resolve`."""

    def __init__(self, setup: Setup, compiler: Compiler) -> None:
        super().__init__(setup)
        self._compiler = compiler

    def resolve(self, token_ids: Tensor) -> Tensor:
        self._compiler.check_step(len(token_ids))
        return super().resolve(token_ids)


class _StrictBuffers(Buffers):
    """All device work between steps is in `write`."""

    def write(self, buffer: Tensor, rows: Ints, values: Tensor) -> None:
        with Tracer():
            super().write(buffer, rows, values)
