"""From a family and its checkpoint to the modules that one rank runs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn

from ferrule.backend import CacheSpec, Collectives, Setup
from ferrule.weights.checkpoint import Checkpoint

from .adapters import AdapterSlots
from .family import Family, ImageEncoder
from .loader import Loader
from .partition import Partition
from .quantization import FP8_LEFTOVERS


class Model(NamedTuple):
    decoder: nn.Module
    image_encoder: ImageEncoder | None
    hidden_size: int
    caches: Sequence[CacheSpec]
    """One for each of `Batch.caches`."""
    vocabulary: range
    """The ids whose logits the decoder gives."""
    rope_switch: int | None
    """The length past which a sequence takes other rotary angles, if one can get there."""
    adapters: AdapterSlots | None = None


def load_model(
    family: Family,
    checkpoint: Checkpoint,
    setup: Setup,
    formats: Collection[str] = ("dense", "fp8"),
    collectives: Collectives | None = None,
) -> Model:
    partition = Partition(family, setup.options.placement)
    load = Loader(family, partition, checkpoint, setup, formats, collectives)
    decoder, encoder = family.build(load), None
    if partition.placement.stage == 0:  # the others would leave the encoder's tensors
        encoder = family.build_image_encoder(load) if family.spec.takes_embeddings else None
        checkpoint.check_all_taken(but=family.leftovers + f"|{FP8_LEFTOVERS}" * family.is_fp8)
    switch = family.rotaries[0].switch_within(load.num_positions) if family.rotaries else None
    caches, vocabulary = partition.caches.tensors, partition.vocabulary
    return Model(
        decoder, encoder, family.spec.hidden_size, caches, vocabulary, switch, load.adapters
    )
