import logging

import torch
from torch import nn

from ferrule.backend import (
    Attention,
    Backend,
    Block,
    Collectives,
    Decoder,
    Memory,
    Options,
    Sampler,
    SelfAttention,
    Setup,
    Transfers,
)

from . import _native, host, modules
from .attention import CpuAttention
from .memory import CpuMemory
from .packer import Packer
from .sampler import CpuSampler
from .support import WEIGHT_FORMATS, can_attend, is_supported
from .transfers import CpuTransfers

logger = logging.getLogger("ferrule.cpu")


class CpuCollectives(Collectives):
    sums_in_rank_order = True  # as logits here never depend on the batch


class CpuBackend(Backend):
    device = torch.device("cpu")
    weight_formats = WEIGHT_FORMATS
    features = Backend.features | {"deterministic", "images", "parallel", "lora"}
    block_sizes = (16, 32, 64, 128)
    option_names = frozenset({"quantize_activations"})
    max_num_batched_tokens = 4096
    max_num_seqs = 256

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        quantize = options.backend_options.get("quantize_activations", True)
        if not isinstance(quantize, bool):
            raise ValueError(
                f"backend_options: quantize_activations must be true or false, not {quantize!r}"
            )
        num_threads = host.num_threads(options.placement.num_local_workers)
        self._machine = _native.Machine(host.instruction_set(), num_threads, quantize)
        self._packer = Packer(self._machine)
        self._can_attend = True
        self._step_bytes: int | None = None

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if self.options.deterministic:
            _require_whole(module)
        # Layers share one plan, so if any needs the portable attention, all of them get it.
        layers = (part for part in module.modules() if isinstance(part, SelfAttention))
        if self._can_attend and not all(map(can_attend, layers)):
            logger.warning(
                "This model's attention is unknown to ferrule-cpu, so it runs in PyTorch: slower, "
                "and not bit-identical across batches; upgrade ferrule-cpu"
            )
            self._can_attend = False
        if not is_supported(module) or (
            isinstance(module, Decoder | Block) and not self._can_attend
        ):
            return module
        lowered = modules.lower(module, setup, self._packer)
        if isinstance(lowered, modules.NativeDecoder):
            self._step_bytes = lowered.peak_bytes
            _native.trim_heap()
        return lowered

    def attention(self, setup: Setup) -> Attention:
        return CpuAttention(setup, self._machine) if self._can_attend else Attention(setup)

    def memory(self, setup: Setup) -> Memory:
        return CpuMemory(setup, self._machine, self._step_bytes)

    def sampler(self, setup: Setup) -> Sampler:
        return CpuSampler(setup, self._machine)

    def transfers(self, setup: Setup) -> Transfers:
        return CpuTransfers(setup)

    def collectives(self, setup: Setup) -> Collectives:
        return CpuCollectives(setup)

    def close(self) -> None:
        self._machine.close()


def _require_whole(module: nn.Module) -> None:
    """The core offers a decoder's layers only if the decoder itself is left to PyTorch."""
    if isinstance(module, Block | SelfAttention) or (
        isinstance(module, Decoder) and not is_supported(module)
    ):
        raise ValueError(
            "deterministic=True needs a model that is native as a whole, and this one has parts "
            "that ferrule-cpu leaves to PyTorch, whose sums may depend on the batch; pass "
            "deterministic=False, or upgrade ferrule-cpu"
        )
