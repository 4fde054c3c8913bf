"""All of the backend that needs no torch_xla, which is enough for `ferrule plan`."""

import torch

from ferrule.backend import Backend, Buckets, Graphs, Memory, Options, Setup

from . import buckets

PROGRAM_BYTES = 2**29  # a TPU keeps the programs' code in the same memory


class PlannedBackend(Backend):
    device = torch.device("meta")
    dtypes = (torch.bfloat16, torch.float32)
    features = Backend.features | {"parallel"}
    option_names = buckets.OPTION_NAMES
    max_num_batched_tokens = 512
    max_num_seqs = 64

    def __init__(self, options: Options, memory_bytes: int = 0) -> None:
        super().__init__(options)
        buckets.check_options(options.backend_options)

    def graphs(self, setup: Setup) -> Graphs:
        return PlannedGraphs(setup)

    def memory(self, setup: Setup) -> Memory:
        return _TpuMemory(setup)


class PlannedGraphs(Graphs):
    def buckets(self) -> Buckets:
        setup, options = self.setup, self.setup.options.backend_options
        return Buckets(buckets.shapes(setup.limits, setup.block_size, options))


class _TpuMemory(Memory):
    def reserve_bytes(self) -> int:
        return PROGRAM_BYTES
