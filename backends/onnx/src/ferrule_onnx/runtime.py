"""All that touches ONNX Runtime: its buffers, and a session for each program."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Handles, Program, Signature, Transfers, allocation_of, make_handle

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as the library starts
import onnxruntime as ort

_ARENA = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", _ARENA, 0, ort.OrtMemType.DEFAULT), None)
_MEMORIES = {"CUDAExecutionProvider": "cuda"}  # any other provider reads the host's
# The fusion would swap a Gemm's operands back, so that each run repacked the weights.
_AS_WRITTEN = {"enable_fallback": False, "disabled_optimizers": ["GemmTransposeFusion"]}


class Runtime(Handles):
    """Each buffer is an `OrtValue`, which the sessions of all buckets are bound to."""

    def __init__(self, provider: str = "CPUExecutionProvider", provider_options: Any = ()) -> None:
        super().__init__()
        self._provider, self._provider_options = provider, provider_options or {}

    @cached_property
    def _memory(self) -> str:
        if self._provider not in (available := ort.get_available_providers()):
            raise ValueError(
                f"this build of ONNX Runtime has no provider {self._provider!r}; use one of "
                f"{', '.join(available)}, or install the build that has it"
            )
        return _MEMORIES.get(self._provider, "cpu")

    def handle(self, array: NDArray[Any]) -> Tensor:
        value = ort.OrtValue.ortvalue_from_numpy(array, self._memory)
        return make_handle(value, array.shape, getattr(torch, array.dtype.name))

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.handle(np.zeros(shape, str(dtype).removeprefix("torch.")))

    def put(self, name: str, tensor: Tensor) -> Tensor:
        return self.handle(tensor.numpy().copy())

    def write(self, buffer: Tensor, rows: NDArray[np.int32], values: Tensor) -> None:
        array = allocation_of(buffer).numpy()  # a view of the host's memory, or a copy of a chip's
        array.reshape(-1, buffer.shape[-1])[rows] = values.numpy()
        if self._memory != "cpu":
            allocation_of(buffer).update_inplace(array)

    def load(self, model: bytes, signature: Signature) -> Program:
        options = ort.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Sessions take turns, so an idle one must hold no cores, and they share their temporaries.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.use_env_allocators", "1")
        providers = [(self._provider, self._provider_options)]
        session = ort.InferenceSession(model, options, providers, **_AS_WRITTEN)
        if self._provider not in session.get_providers():
            raise RuntimeError(f"{self._provider} did not start; ONNX Runtime has logged why")

        results = {n: self.zeros(tuple(x.shape), x.dtype) for n, x in signature.outputs.items()}
        binding, buffers = session.io_binding(), {**signature.inputs, **results}
        for name, buffer in signature.inputs.items():
            binding.bind_ortvalue_input(name, allocation_of(buffer))
        for output in session.get_outputs():  # "cache_0@1" is written in place, into "cache_0"
            buffer = buffers[output.name.partition("@")[0]]
            binding.bind_ortvalue_output(output.name, allocation_of(buffer))

        def program(packed: Tensor) -> dict[str, Tensor]:
            binding.bind_ortvalue_input("packed", allocation_of(packed))
            session.run_with_iobinding(binding)
            return results

        return program


class OnnxTransfers(Transfers):
    def upload(self, arrays: Sequence[NDArray[np.int32]]) -> Tensor:
        assert isinstance(self.setup.buffers, Runtime)
        return self.setup.buffers.handle(np.concatenate(arrays, axis=None))

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        arrays = [allocation_of(tensor).numpy() for tensor in tensors]
        return lambda: arrays
