"""What a family of models defines."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ferrule.backend import Elementwise, Setup
from ferrule.backend.ops.pointwise import ActivationName
from ferrule.weights.checkpoint import Checkpoint, ShapesOnly
from ferrule.weights.quantized.methods import find_scheme

from .config import ModelConfig
from .drafter import Drafter
from .loader import Loader
from .recording import Recording
from .rotary import MRope
from .traced import Traced
from .vision.loader import TowerLoader

ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int


class ImageEncoder(Protocol):
    peak_bytes: int
    """At least what any image's pixels, temporaries and rows take."""

    def __call__(self, pixels: Tensor) -> Tensor:
        """From one image's uint8 pixels to [num_tokens, hidden_size], both on the device."""


class Family(ABC):
    """An architecture: its config's fields, its maths, and its tensors' names.

    It is made from the config alone, so that the core can check a model before it reads weights.
    """

    spec: ModelSpec
    max_positions: int
    defaults: ClassVar[dict[str, Any]] = {}
    """For the fields that a config leaves out. `self.config` has them filled in."""
    leftovers = r".*\.rotary_emb\.inv_freq"
    """Matches the buffers that old checkpoints hold beside the weights."""
    fits_float16 = True
    """Whether the published models' activations stay within its range."""
    takes_images = False
    """Then `forward` calls `Loader.overlay_images`, and `build_image_encoder` is defined."""
    skips_images = False
    image_token_id: int | None = None
    """What `forward` gets in place of the ids of an image's tokens, if it reads those too."""
    mrope: MRope | None = None
    """The angles of all its layers, if an image's tokens have positions in three dimensions."""
    can_be_captured = True
    """Whether a step never waits for a value on the device. If not, it runs eagerly."""
    drafter: Drafter | None = None
    """The one that `speculative_config` asks for."""

    def __init_subclass__(cls) -> None:
        if unused := vars(cls).keys() & {"build", "build_block", "build_attention", "build_mlp"}:
            raise TypeError(
                f"{cls.__name__}.{min(unused)} would never be called, as a family is now a "
                "`forward`; see the upgrade steps in Ferrule's changelog"
            )

    def __init__(self, config: ModelConfig) -> None:
        self.config = config.with_defaults(self.defaults)
        self.scheme = find_scheme(config.name, config.fields, config.choices.source)

    @abstractmethod
    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        """Every token's logits. It is run to record the model's graph, and never to compute."""

    def expect_images(self, tensors: str) -> None:
        """Take images. With `language_model_only`, leave the encoder's `tensors` unread instead."""
        self.skips_images = self.config.choices.language_model_only
        self.takes_images = not self.skips_images
        if self.skips_images:
            self.leftovers += f"|{tensors}"

    def build_image_encoder(self, load: TowerLoader) -> ImageEncoder:
        raise NotImplementedError

    def build_mtp(self) -> Drafter | None:
        """The drafter that its checkpoints hold, if any."""
        return None

    def check_setup(self, setup: Setup) -> None:  # noqa: B027
        """Raise if the model cannot run so. It is called before any weight is read."""

    @cached_property
    def outline(self) -> Recording:
        """The recording that the config alone gives, for reading and not for rewriting."""
        return self.record_with_drafter(ShapesOnly(), torch.float32)

    def record_with_drafter(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Recording:
        recording = self.record(checkpoint, dtype)
        if self.drafter:
            recording.drafter = self.drafter.record(recording, checkpoint, dtype)
        return recording

    def record(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Recording:
        recording = Recording(self.config.name)
        has_windows = not self.config.choices.disable_sliding_window
        load = Loader(recording, checkpoint, dtype, has_windows=has_windows)
        logits = self.forward(load, Traced(recording, recording.input("token_ids")))
        if not isinstance(logits, Traced):
            raise TypeError(f"{type(self).__name__}.forward must return the logits, not {logits!r}")
        recording.logits = logits.value
        last = recording.nodes[-1]
        if last.is_a(Elementwise) and last.output is recording.logits:
            last.op.spec = replace(last.op.spec, gives_float32=True)
        return recording
