"""All that touches the device: its arrays, and the executables that replace them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import (
    Handles,
    Memory,
    Program,
    Signature,
    StaticBuffers,
    Transfers,
    allocation_of,
    make_handle,
)

from .dtypes import jax_dtype, to_numpy, to_torch

_PROGRAM_BYTES = 2**29  # a TPU keeps the programs' code in the same memory


@dataclass
class Cell:
    """JAX's arrays never change. An update is donated the memory of one, and takes its place."""

    array: Array


def _handle(array: Array) -> Tensor:
    return make_handle(Cell(array), array.shape, getattr(torch, array.dtype.name))


class Arrays(StaticBuffers, Handles):
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        array = jnp.zeros(shape, jax_dtype(dtype))
        _row_writer(array.shape, array.dtype)  # now, so that no request waits for the compiler
        return _handle(array)

    def put(self, name: str, tensor: Tensor) -> Tensor:
        return make_handle(Cell(jax.device_put(to_numpy(tensor))), tensor.shape, tensor.dtype)

    def write_part(self, buffer: Tensor, rows: NDArray[np.int32], values: Tensor) -> None:
        cell = allocation_of(buffer)
        write = _row_writer(cell.array.shape, cell.array.dtype)
        cell.array = write(cell.array, rows, to_numpy(values))

    def read(self, buffer: Tensor) -> Tensor:
        return to_torch(allocation_of(buffer).array)

    def replace(self, buffer: Tensor, contents: Tensor) -> None:
        allocation_of(buffer).array = jax.device_put(to_numpy(contents))


@cache
def _row_writer(shape: tuple[int, ...], dtype: jnp.dtype[Any]) -> jax.stages.Compiled:
    count, width = Arrays.rows_per_write(shape), shape[-1]

    def write(array: Array, rows: Array, values: Array) -> Array:
        return array.reshape(-1, width).at[rows].set(values).reshape(shape)

    like = jax.ShapeDtypeStruct
    arguments = like(shape, dtype), like((count,), jnp.int32), like((count, width), dtype)
    return jax.jit(write, donate_argnums=0).lower(*arguments).compile()


def load(code: bytes, signature: Signature) -> Program:
    cells = [allocation_of(buffer) for buffer in signature.inputs.values()]
    written = [list(signature.inputs).index(name) for name in signature.updates.values()]
    exported = jax.export.deserialize(bytearray(code))
    step = jax.jit(exported.call, donate_argnums=[1 + index for index in written])
    executable = step.lower(*exported.in_avals).compile()

    def program(packed: Tensor) -> dict[str, Tensor]:
        results = executable(allocation_of(packed).array, *(cell.array for cell in cells))
        for index, array in zip(written, results[len(signature.outputs) :], strict=True):
            cells[index].array = array
        return dict(zip(signature.outputs, map(_handle, results), strict=False))

    return program


class JaxTransfers(Transfers):
    def upload(self, arrays: Sequence[NDArray[np.int32]]) -> Tensor:
        return _handle(jax.device_put(np.concatenate(arrays, axis=None)))

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        arrays = jax.copy_to_host_async([allocation_of(tensor).array for tensor in tensors])
        return lambda: [np.array(array) for array in arrays]


class JaxMemory(Memory):
    def free_bytes(self) -> int:
        if not (stats := jax.local_devices()[0].memory_stats()):  # the CPU device keeps none
            return super().free_bytes()
        share = int(stats["bytes_limit"] * self.setup.options.memory_utilization)
        return share - stats["bytes_in_use"] - _PROGRAM_BYTES
