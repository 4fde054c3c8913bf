import logging

from torch import nn

from ferrule.backend import (
    Attention,
    Backend,
    Decoder,
    Embedding,
    Experts,
    Linear,
    Options,
    Sampler,
    Setup,
)

from . import parallel
from .attention import PagedAttention
from .chip import Chip, Launcher
from .decoder import FusedDecoder
from .parts import BlockEmbedding, GroupedExperts, KernelLinear
from .planes import CODINGS
from .sampler import FusedSampler
from .support import is_known

logger = logging.getLogger("ferrule.gpu")


class TritonBackend(Backend):
    """The parts that are kernels. A vendor's subclass adds graphs, memory and transfers."""

    features = Backend.features | parallel.FEATURES | {"deterministic", "lora"}
    option_names = parallel.OPTION_NAMES

    def __init__(self, options: Options, chip: Chip) -> None:
        super().__init__(options)
        self.launch = Launcher(chip)
        if chip.reads_blocks:
            self.weight_formats |= frozenset(CODINGS)
        if chip.is_hopper:
            self.weight_formats |= {"fp8"}
            self.features |= {"fp8_cache"}

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Decoder) and is_known(module):
            return FusedDecoder(module, setup, self.launch)
        if isinstance(module, Decoder):
            if setup.options.deterministic:
                raise ValueError(
                    "deterministic=True needs the fused decoder, and this model has layers that it "
                    "does not know; pass deterministic=False, or use another device"
                )
            logger.info("The model has layers with no fused kernel, so they run in PyTorch")
        if not is_known(module):
            return module
        if isinstance(module, Experts):
            return GroupedExperts(module, setup, self.launch)
        if isinstance(module, Linear) and module.weight.format in CODINGS:
            return KernelLinear(module, setup, self.launch)
        if isinstance(module, Embedding) and module.weight.format in CODINGS:
            return BlockEmbedding(module, setup, self.launch)
        return module

    def attention(self, setup: Setup) -> Attention:
        return PagedAttention(setup, self.launch)

    def sampler(self, setup: Setup) -> Sampler:
        return FusedSampler(setup, self.launch)
