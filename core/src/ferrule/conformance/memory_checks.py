"""The `Memory` part, whose three answers size the KV cache."""

from collections.abc import Iterator

import numpy as np
import psutil
import torch

from ferrule.backend import Backend, Memory
from ferrule.backend.buffers import HOST
from ferrule.worker.units import format_bytes

from .check import Check, make_check, require
from .target import Target, Unsupported, open_backend, part_setup

_TEMPORARY_BYTES = 64 * 2**20
_PIECE_BYTES = 2**30  # some devices limit the size of one tensor


def _profiled(backend: Backend) -> Memory:
    """The core asks for the peak first."""
    memory = backend.memory(part_setup(backend))
    memory.peak_bytes(lambda: None)
    return memory


def _free_follows_share(target: Target) -> None:
    """`free_bytes` is what is left of the engine's share: `setup.options.memory_utilization`."""
    small, large = (
        _profiled(open_backend(target, memory_utilization=share)).free_bytes()
        for share in (0.05, 0.2)
    )
    require(large > 0, f"free_bytes says {large} on a device that holds no model")
    require(
        small < 0.9 * large,
        f"free_bytes says {format_bytes(small)} with a share of 0.05, "
        f"and {format_bytes(large)} with 0.2",
    )


def _free_exists(target: Target) -> None:
    """`free_bytes` counts bytes, on this device, that no one else holds."""
    backend = open_backend(target, memory_utilization=0.05)
    memory = _profiled(backend)
    free, reserve, buffers = memory.free_bytes(), memory.reserve_bytes(), memory.setup.buffers
    require(reserve >= 0, f"reserve_bytes says {reserve}")
    claim = f"free_bytes says {format_bytes(free)} with a share of 0.05"
    if buffers.device == HOST:  # the host promises memory that it lacks
        total = psutil.virtual_memory().total
        require(free <= total, f"{claim}, but the host has {format_bytes(total)} in all")
        return
    pieces = []
    try:
        for start in range(0, free, _PIECE_BYTES):
            size = min(free - start, _PIECE_BYTES) // 4
            pieces.append(buffers.zeros((size,), torch.int32))
    except (RuntimeError, MemoryError) as error:
        taken = format_bytes(len(pieces) * _PIECE_BYTES)
        raise AssertionError(f"{claim}, but allocation failed after {taken}") from error
    finally:
        pieces.clear()


def _peak(target: Target) -> None:
    """`peak_bytes` is the most that `run` held at once, though it has freed all by its end."""
    backend = open_backend(target)
    runs: list[object] = []
    setup = part_setup(backend)
    transfers = backend.transfers(setup)

    def run() -> None:
        packed = transfers.upload([np.ones(1, np.int32)])
        last = packed.repeat(_TEMPORARY_BYTES // 4)[-1:].clone()
        runs.append(last.is_meta or transfers.download([last])())

    peak = backend.memory(setup).peak_bytes(run)
    require(peak >= 0, f"peak_bytes says {peak}")
    if not runs:
        raise Unsupported(f"{target.device} works out its peak without a run")
    require(
        peak >= 0.9 * _TEMPORARY_BYTES,
        f"peak_bytes says {format_bytes(peak)} for a run that held "
        f"{format_bytes(_TEMPORARY_BYTES)}",
    )


def checks() -> Iterator[Check]:
    yield make_check("memory/share", "memory", _free_follows_share)
    yield make_check("memory/free", "memory", _free_exists)
    yield make_check("memory/peak", "memory", _peak)
