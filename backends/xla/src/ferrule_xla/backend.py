"""The portable parts, each told what a tracing compiler needs to hear."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import (
    Attention,
    Batch,
    CacheSpec,
    Collectives,
    Graphs,
    Memory,
    Options,
    Program,
    Sampler,
    Samples,
    Sampling,
    SelfAttention,
    Setup,
    Shape,
    Transfers,
)

from . import tracer
from .planning import PROGRAM_BYTES, PlannedBackend, PlannedGraphs
from .ranks import XlaCollectives, bind
from .runtime import IS_TPU, metrics, precision, torch_xla, xla_model

Ints = NDArray[np.int32]


class XlaBackend(PlannedBackend):
    """It has no eager mode, so `enforce_eager` changes nothing."""

    overlap = 1
    loads_on_host = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        bind(options.placement)
        self.device = torch_xla.device()

    def attention(self, setup: Setup) -> Attention:
        return _Attention(setup)

    def graphs(self, setup: Setup) -> Graphs:
        return _Graphs(setup)

    def memory(self, setup: Setup) -> Memory:
        return _Memory(setup)

    def sampler(self, setup: Setup) -> Sampler:
        return _Sampler(setup)

    def transfers(self, setup: Setup) -> Transfers:
        return _Transfers(setup)

    def collectives(self, setup: Setup) -> Collectives:
        return XlaCollectives(setup)

    def close(self) -> None:
        xla_model.wait_device_ops()


class _Attention(Attention):
    def allocate(self, spec: CacheSpec, num_blocks: int) -> Tensor:
        return tracer.track(super().allocate(spec, num_blocks))

    def attend(self, qkv: Tensor, layer: SelfAttention, batch: Batch) -> Tensor:
        output = super().attend(qkv, layer, batch)
        tracer.flush()
        return output


class _Sampler(Sampler):
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return tracer.track(super().zeros(shape, dtype))

    def set_bias(
        self, row: int, token_ids: Ints, values: NDArray[np.float32], others: float
    ) -> None:
        super().set_bias(row, token_ids, values, others)
        tracer.flush()

    def set_history(self, row: int, prompt_ids: Ints, output_ids: Ints) -> None:
        super().set_history(row, prompt_ids, output_ids)
        tracer.flush()

    def sample(self, logits: Tensor, sampling: Sampling) -> Samples:
        samples = super().sample(logits, sampling)
        tracer.flush()
        return samples


class _Graphs(PlannedGraphs):
    can_branch = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        is_rounded = IS_TPU and precision.get_mat_mul_precision() != "highest"
        if setup.dtype == torch.float32 and is_rounded:  # a TPU multiplies in bfloat16 by default
            precision.set_mat_mul_precision("highest")

    def compile(self, step: Program, bucket: Shape, example: Tensor) -> Program:
        return tracer.compile(step, example)

    def num_compilations(self) -> int:
        return metrics.counter_value("UncachedCompile") or 0


class _Memory(Memory):
    def peak_bytes(self, run: Callable[[], None]) -> int:
        """The temporaries before any fusion, from a trace alone: nothing compiles for it."""
        with tracer.tracing():
            return super().peak_bytes(run)

    def free_bytes(self) -> int:
        if not IS_TPU:
            return super().free_bytes()
        memory = xla_model.get_memory_info(self.setup.device)
        share = self.setup.options.memory_utilization
        return int(memory["bytes_limit"] * share) - memory["bytes_used"]

    def reserve_bytes(self) -> int:
        return PROGRAM_BYTES if IS_TPU else 0


class _Transfers(Transfers):
    can_bitcast = False

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Each run has result buffers of its own, so they can be read after the next has begun."""
        if tracer.is_tracing:
            return list  # the profile's steps never run
        return lambda: [tensor.numpy(force=True) for tensor in tensors]
