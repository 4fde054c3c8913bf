import logging

from torch import nn

from ferrule.backend import Attention, Backend, Decoder, Options, Sampler, Setup

from .attention import PagedAttention
from .chip import Chip, Launcher
from .decoder import FusedDecoder, can_fuse
from .sampler import FusedSampler

logger = logging.getLogger("ferrule.gpu")


class TritonBackend(Backend):
    """The parts that are kernels. A vendor's subclass adds graphs, memory and transfers."""

    features = Backend.features | {"deterministic"}

    def __init__(self, options: Options, chip: Chip) -> None:
        super().__init__(options)
        self.launch = Launcher(chip)
        if chip.is_hopper:
            self.weight_formats |= {"fp8"}
            self.features |= {"fp8_cache"}

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if can_fuse(module):
            return FusedDecoder(module, setup, self.launch)
        if isinstance(module, Decoder):
            if setup.options.deterministic:
                raise ValueError(
                    "deterministic=True needs the fused decoder, and this model has layers that it "
                    "does not know; pass deterministic=False, or use another device"
                )
            logger.info("The model has layers with no fused kernel, so they run in PyTorch")
        return module

    def attention(self, setup: Setup) -> Attention:
        if setup.options.fp8_cache:
            logger.warning(
                "An FP8 cache ruins models whose keys have large offsets, such as Pythia: compare "
                "this model's answers with kv_cache_dtype='auto'"
            )
        return PagedAttention(setup, self.launch)

    def sampler(self, setup: Setup) -> Sampler:
        return FusedSampler(setup, self.launch)
