"""What a family of models defines."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from torch import Tensor, nn

from ferrule.backend import AttentionSpec, DecoderSpec
from ferrule.backend.specs import Activation

from .config import ModelConfig
from .quantization import is_fp8_checkpoint
from .rotary import Rotary

if TYPE_CHECKING:
    from .loader import Loader

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class ImageEncoder(Protocol):
    peak_bytes: int
    """At least what any image's pixels, temporaries and rows take."""

    def __call__(self, pixels: Tensor) -> Tensor:
        """From one image's uint8 pixels to [num_tokens, hidden_size], both on the device."""


class Family(ABC):
    """Made from the config alone, so that the core can check a model before it reads weights."""

    spec: DecoderSpec
    attention: list[AttentionSpec]
    """One for each layer."""
    rotaries: Sequence[Rotary] = ()
    """One for each layer, or none at all."""
    max_positions: int
    defaults: ClassVar[dict[str, Any]] = {}
    """For the fields that a config leaves out. `self.config` has them filled in."""
    leftovers = r".*\.rotary_emb\.inv_freq"
    """Matches the buffers that old checkpoints hold beside the weights."""
    fits_float16 = True
    """Whether the published models' activations stay within its range."""
    can_be_captured = True
    """Whether a step never waits for a value on the device. If not, it runs eagerly."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config.with_defaults(self.defaults)
        self.is_fp8 = is_fp8_checkpoint(config)

    @abstractmethod
    def build(self, load: Loader) -> nn.Module:
        """What `load.decoder` returns, or another module that takes a `Batch` and gives logits."""

    def build_image_encoder(self, load: Loader) -> ImageEncoder:
        """Called if `spec.takes_embeddings`."""
        raise NotImplementedError
