"""The device, its memory and its transfers, whatever the kernels."""

from typing import NamedTuple

import torch

from ferrule.backend import Memory, Options, Setup

from ._gpu import parallel
from ._gpu.device import GpuDevice
from ._gpu.memory import DeviceMemory

OPTION_NAMES = parallel.OPTION_NAMES | {"kernels", "graphs"}
STEP_LIMITS = (2048, 128)
"""The default tokens and sequences in a step."""


class Gpu(NamedTuple):
    device: torch.device
    num_cores: int
    memory_bytes: int
    has_bfloat16: bool


def current_gpu() -> Gpu:
    device = torch.device("xpu", torch.xpu.current_device())
    gpu = torch.xpu.get_device_properties(device)
    # The Arc A770 reports bfloat16, and is known to compute wrongly in it.
    has_bfloat16 = gpu.has_bfloat16_conversions and "A770" not in gpu.name
    return Gpu(device, gpu.gpu_subslice_count, gpu.total_memory, has_bfloat16)


class XpuDevice(GpuDevice):
    """What does not depend on the kernels."""

    option_names = OPTION_NAMES
    max_num_batched_tokens, max_num_seqs = STEP_LIMITS
    captures = False

    def take_device(self, options: Options) -> None:
        self._binding = parallel.DeviceBinding(options, torch.xpu, "xccl", "ZE_AFFINITY_MASK")

    def adopt(self, gpu: Gpu) -> None:
        self.features |= parallel.FEATURES
        self._memory_bytes = gpu.memory_bytes
        if not gpu.has_bfloat16:
            self.dtypes = (torch.float16, torch.float32)
        self.bind(gpu.device)

    def memory(self, setup: Setup) -> Memory:
        return _XpuMemory(
            setup,
            self._foreign_bytes,
            self._binding.num_sharers,
            self._memory_bytes,
            captures=self.captures,
        )


class PortableXpuBackend(XpuDevice):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.take_device(options)
        self.adopt(current_gpu())


class _XpuMemory(DeviceMemory):
    def __init__(
        self,
        setup: Setup,
        foreign_bytes: int,
        num_sharers: int,
        total_bytes: int,
        *,
        captures: bool,
    ) -> None:
        super().__init__(setup, foreign_bytes, num_sharers)
        self._total_bytes, self._captures = total_bytes, captures

    def free_bytes(self) -> int:
        try:
            return super().free_bytes()
        except RuntimeError:  # some drivers cannot say what is free
            return self._share(self._total_bytes) - self._held_bytes()

    def reserve_bytes(self) -> int:
        return super().reserve_bytes() if self._captures else 0
