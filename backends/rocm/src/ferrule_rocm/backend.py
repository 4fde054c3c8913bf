from typing import NamedTuple

import torch

from ferrule.backend import Attention, Graphs, Memory, Options, Setup

from ._gpu.backend import TritonBackend
from ._gpu.chip import Chip
from ._gpu.device import TorchCudaDevice
from ._gpu.parallel import DeviceBinding
from ._gpu.planning import PlannedBackend
from .graphs import HipGraphs
from .launch import AmdAttention, AmdLauncher, is_cdna
from .memory import HipMemory, warm_up_bytes
from .plugin import SUPPORTED, is_supported

_LARGE_GPU_BYTES = 60 * 2**30


class Gpu(NamedTuple):
    device: torch.device
    arch: str
    num_cores: int
    memory_bytes: int
    is_integrated: bool = False


def current_gpu() -> Gpu:
    """A ROCm build of torch calls its devices "cuda"."""
    device = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.partition(":")[0]  # as in "gfx942:sramecc+:xnack-"
    return Gpu(device, arch, gpu.multi_processor_count, gpu.total_memory, bool(gpu.is_integrated))


def step_limits(memory_bytes: int) -> tuple[int, int]:
    """The default tokens and sequences in a step."""
    return (16384, 1024) if memory_bytes >= _LARGE_GPU_BYTES else (4096, 256)


def planned(options: Options, memory_bytes: int) -> PlannedBackend:
    return PlannedBackend(options, step_limits(memory_bytes), warm_up_bytes)


class RocmBackend(TorchCudaDevice, TritonBackend):
    def __init__(self, options: Options) -> None:
        # On ROCm, "nccl" is RCCL.
        self._binding = DeviceBinding(options, torch.cuda, "nccl", "HIP_VISIBLE_DEVICES")
        gpu = self._gpu = current_gpu()
        if not is_supported(gpu.arch):
            raise RuntimeError(
                f"this worker's GPU is a {gpu.arch}, and the kernels need {SUPPORTED}; "
                "choose another with HIP_VISIBLE_DEVICES"
            )
        super().__init__(options, Chip(num_cores=gpu.num_cores, reads_blocks=is_cdna(gpu.arch)))
        self.launch = AmdLauncher(self.launch.chip, gpu.arch)
        self.max_num_batched_tokens, self.max_num_seqs = step_limits(gpu.memory_bytes)
        self.bind(gpu.device)

    def attention(self, setup: Setup) -> Attention:
        return AmdAttention(setup, self.launch, self._gpu.arch)

    def graphs(self, setup: Setup) -> Graphs:
        return HipGraphs(self._binding.settled(setup), self.launch)

    def memory(self, setup: Setup) -> Memory:
        return HipMemory(
            self._binding.settled(setup),
            self._foreign_bytes,
            self._binding.num_sharers,
            is_integrated=self._gpu.is_integrated,
        )
