import logging
import threading

import torch
import triton

from ferrule.backend import DraftCost, Graphs, Memory, Options, Setup

from ._gpu.backend import TritonBackend
from ._gpu.chip import Chip
from ._gpu.device import TorchCudaDevice
from ._gpu.graphs import CapturedGraphs
from ._gpu.memory import DeviceMemory
from ._gpu.parallel import DeviceBinding
from ._gpu.planning import PlannedBackend

logger = logging.getLogger("ferrule.gpu")

# That the Gluon kernels compile is not enough: they rely on barriers that Triton inserts, and those
# change from release to release. To add one, run `nox -s newest -- tests/triton` with it listed.
GLUON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
_LARGE_GPU_BYTES = 70 * 2**30


def step_limits(memory_bytes: int) -> tuple[int, int]:
    """The default tokens and sequences in a step."""
    return (16384, 1024) if memory_bytes >= _LARGE_GPU_BYTES else (8192, 256)


def planned(options: Options, memory_bytes: int) -> PlannedBackend:
    """A large GPU is taken for a Hopper, the only kind that has 16-bit matmuls of ours."""
    is_hopper = memory_bytes >= _LARGE_GPU_BYTES
    return PlannedBackend(options, step_limits(memory_bytes), is_hopper=is_hopper)


def start_hashing_triton() -> threading.Thread:
    """Triton's first kernel, even a cached one, waits for a hash of its 400 MB library.

    It keeps the result, and hashing lets go of the GIL, so that can be done while weights load.
    """
    key = getattr(triton.runtime.cache, "triton_key", None)  # it has moved before
    thread = threading.Thread(target=key, name="ferrule-triton-key", daemon=True)
    thread.start()
    return thread


class CudaBackend(TorchCudaDevice, TritonBackend):
    features = TritonBackend.features | {"host_cache"}
    draft_cost = DraftCost(fixed=1.0, per_token=0.03)

    def __init__(self, options: Options) -> None:
        self._hashing = start_hashing_triton()
        self._binding = DeviceBinding(options, torch.cuda, "nccl", "CUDA_VISIBLE_DEVICES")
        device = torch.device("cuda", torch.cuda.current_device())
        gpu = torch.cuda.get_device_properties(device)
        chip = Chip(
            num_cores=gpu.multi_processor_count,
            is_hopper=gpu.major == 9,
            has_fp8=(gpu.major, gpu.minor) >= (8, 9),
            has_gluon=gpu.major == 9 and triton.__version__.startswith(GLUON_RELEASES),
        )
        if chip.is_hopper and not chip.has_gluon:
            logger.info(
                "Triton is %s, and some kernels need 3.6 to 3.9: long prompts and quantised "
                "models will be slower",
                triton.__version__,
            )
        super().__init__(options, chip)
        self.max_num_batched_tokens, self.max_num_seqs = step_limits(gpu.total_memory)
        self.bind(device)

    def graphs(self, setup: Setup) -> Graphs:
        self._hashing.join()  # or the first kernel would begin again
        return CapturedGraphs(self._binding.settled(setup), self.launch)

    def memory(self, setup: Setup) -> Memory:
        return DeviceMemory(
            self._binding.settled(setup), self._foreign_bytes, self._binding.num_sharers
        )
