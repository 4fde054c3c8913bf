"""The portable parts, each told what a tracing compiler needs to hear."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ferrule.backend import (
    Buffers,
    Collectives,
    Graph,
    Graphs,
    Memory,
    Options,
    Program,
    Region,
    Setup,
    Shape,
    StepFunction,
    TiledExperts,
    Transfers,
)

from . import tracer
from .buffers import XlaBuffers
from .experts import LoopedExperts
from .planning import PROGRAM_BYTES, PlannedBackend, PlannedGraphs
from .ranks import XlaCollectives, bind
from .runtime import IS_TPU, metrics, precision, torch_xla, xla_model


class XlaBackend(PlannedBackend):
    """It has no eager mode, so `enforce_eager` changes nothing."""

    overlap = 1
    loads_on_host = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        bind(options.placement)
        self.device = torch_xla.device()
        self._buffers = XlaBuffers(self.device)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Graph) and "state_table" in module.inputs:
            _multiply_in_float32()  # a state's rounding errors would add up along its sequence
        if isinstance(module, Region):
            module.lower_ops(lambda op: self.lower(op, setup))
            return CompiledLayer(module)
        if TiledExperts.covers(module):
            return LoopedExperts(module)
        return super().lower(module, setup)

    def buffers(self) -> Buffers:
        return self._buffers

    def graphs(self, setup: Setup) -> Graphs:
        return _Graphs(setup)

    def memory(self, setup: Setup) -> Memory:
        return _Memory(setup, self._buffers)

    def transfers(self, setup: Setup) -> Transfers:
        return _Transfers(setup, self._buffers)

    def collectives(self, setup: Setup) -> Collectives:
        return XlaCollectives(setup)

    def close(self) -> None:
        xla_model.wait_device_ops()


class CompiledLayer(nn.Module):
    """A program of its own. XLA knows an equal layer's by its hash, and compiles it only once."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self._region = region

    def forward(self, *inputs: Any) -> Any:
        # Indices are slices of the upload, which cost less to take again than to hand over.
        rows = {i: x for i, x in enumerate(inputs) if self._region.inputs[i].width}
        given = dict(enumerate(inputs)) | dict(zip(rows, tracer.cut([*rows.values()]), strict=True))
        outputs = tracer.cut(self._region.run([*given.values()]))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _multiply_in_float32() -> None:
    """By default a TPU rounds a matmul's float32 operands to bfloat16."""
    if IS_TPU and precision.get_mat_mul_precision() != "highest":
        precision.set_mat_mul_precision("highest")


class _Graphs(PlannedGraphs):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.dtype == torch.float32:
            _multiply_in_float32()

    def compile(self, step: StepFunction, bucket: Shape, example: Tensor) -> Program:
        return tracer.compile(step, example)

    def num_compilations(self) -> int:
        return metrics.counter_value("UncachedCompile") or 0


class _Memory(Memory):
    def __init__(self, setup: Setup, buffers: XlaBuffers) -> None:
        super().__init__(setup)
        self._buffers = buffers

    def peak_bytes(self, run: Callable[[], None]) -> int:
        """The temporaries before any fusion, from a trace alone: nothing compiles for it."""
        with self._buffers.dry_run():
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

    def __init__(self, setup: Setup, buffers: XlaBuffers) -> None:
        super().__init__(setup)
        self._buffers = buffers

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Each run has result buffers of its own, so they can be read after the next has begun."""
        if self._buffers.is_dry_run:
            return list
        return lambda: [tensor.numpy(force=True) for tensor in tensors]
