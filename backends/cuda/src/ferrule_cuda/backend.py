import logging
import weakref
from typing import ClassVar

import torch
import triton

from ferrule.backend import Collectives, Graphs, Memory, Options, Setup, Transfers

from ._gpu.backend import TritonBackend
from ._gpu.chip import Chip
from ._gpu.graphs import CapturedGraphs
from ._gpu.memory import DeviceMemory
from ._gpu.parallel import Seat
from ._gpu.planning import PlannedBackend
from ._gpu.transfers import PinnedTransfers

logger = logging.getLogger("ferrule.gpu")

GLUON_RELEASES = ("3.6.", "3.7.", "3.8.")  # its interface is experimental, and may change
_LARGE_GPU_BYTES = 70 * 2**30


def step_limits(memory_bytes: int) -> tuple[int, int]:
    """The default tokens and sequences in a step."""
    return (16384, 1024) if memory_bytes >= _LARGE_GPU_BYTES else (8192, 256)


def planned(options: Options, memory_bytes: int) -> PlannedBackend:
    """A large GPU is taken for a Hopper, the only kind that has FP8 and products of ours."""
    is_hopper = memory_bytes >= _LARGE_GPU_BYTES
    return PlannedBackend(options, step_limits(memory_bytes), is_hopper=is_hopper)


class CudaBackend(TritonBackend):
    overlap = 1
    _open: ClassVar[weakref.WeakSet["CudaBackend"]] = weakref.WeakSet()

    def __init__(self, options: Options) -> None:
        self._seat = Seat(options, torch.cuda, "nccl", "CUDA_VISIBLE_DEVICES")
        self.device = torch.device("cuda", torch.cuda.current_device())
        gpu = torch.cuda.get_device_properties(self.device)
        chip = Chip(
            num_cores=gpu.multi_processor_count,
            is_hopper=gpu.major == 9,
            has_gluon=gpu.major == 9 and triton.__version__.startswith(GLUON_RELEASES),
        )
        if chip.is_hopper and not chip.has_gluon:
            logger.info(
                "Triton is %s, and two kernels need 3.6 to 3.8: long prompts and one stream of a "
                "quantised model will be slower",
                triton.__version__,
            )
        super().__init__(options, chip)
        self.max_num_batched_tokens, self.max_num_seqs = step_limits(gpu.total_memory)

        torch.cuda.empty_cache()
        self._foreign_bytes = torch.cuda.memory_reserved(self.device)
        self._open.add(self)

    def graphs(self, setup: Setup) -> Graphs:
        return CapturedGraphs(self._seat.settled(setup), self.launch)

    def memory(self, setup: Setup) -> Memory:
        return DeviceMemory(self._seat.settled(setup), self._foreign_bytes, self._seat.num_sharers)

    def transfers(self, setup: Setup) -> Transfers:
        return PinnedTransfers(setup, self.overlap)

    def collectives(self, setup: Setup) -> Collectives:
        return self._seat.collectives(setup)

    def close(self) -> None:
        self._open.discard(self)
        torch.cuda.synchronize(self.device)
        if not self._open:  # another engine's graphs may hold the address of a workspace
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
