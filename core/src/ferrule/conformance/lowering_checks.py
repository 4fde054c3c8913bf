"""`Backend.lower`, on layers whose specs use the fields that a Llama leaves at their defaults."""

from collections.abc import Iterator

import torch

from ferrule.backend import BLOCK_FORMATS, Backend, Options

from .check import Check, Unsupported, make_check, require
from .lowering_rig import Variant, lowered_logits
from .target import Target, open_backend

_TOLERANCE = 0.1  # as a share of the logits; it lets a kernel round its inputs to 8 bits
_FORMATS = ("fp8", *BLOCK_FORMATS)
_VARIANTS = {
    "plain": Variant(),
    "head-norms": Variant(head_norms=True),
    "long-rotary": Variant(long_rotary=True),
    "norms-around": Variant(norms="around"),
    "norms-after": Variant(norms="after"),
    "relu": Variant(activation="relu"),
    "embedding-scale": Variant(embedding_scale=4.0),
    "embedding-size": Variant(embedding_size=128),
    "learned-positions": Variant(learned_positions=True),
    "given-embeddings": Variant(takes_embeddings=True),
    "logits-cap": Variant(logits_cap=1.0),
    "experts/softmax": Variant(routing="softmax"),
    "experts/normalised": Variant(routing="normalised"),
    "experts/sparse-mixer": Variant(routing="sparse_mixer"),
    **{f"format/{name}": Variant(format=name) for name in _FORMATS},
    **{f"experts/{name}": Variant(format=name, routing="normalised") for name in _FORMATS},
}


class _Portable(Backend):
    dtypes = (torch.float32,)

    def __init__(self) -> None:
        super().__init__(Options())
        self.device = torch.get_default_device()


def _matches_portable(target: Target, variant: Variant) -> None:
    """`lower` must return a layer as it is unless `spec.only_uses` the fields that it follows."""
    backend = open_backend(target, *["images"] * variant.takes_embeddings)
    if variant.format not in backend.weight_formats:
        raise Unsupported(f"{target.device} does not declare the weight format {variant.format}")
    got, expected = lowered_logits(backend, variant), lowered_logits(_Portable(), variant)
    require(got.isfinite().all(), "the lowered decoder's logits are not numbers")
    # Rounding may send a token or two to another expert, so the middle prompt decides.
    error = float(((got - expected).norm(dim=1) / expected.norm(dim=1)).median())
    changes = {k: v for k, v in vars(variant).items() if v != getattr(Variant, k)}
    require(
        error <= _TOLERANCE,
        f"the lowered decoder's logits are off by {error:.0%} of the portable one's (tolerance "
        f"{_TOLERANCE:.0%}), for a Llama with {changes or 'nothing changed'}",
    )


def checks() -> Iterator[Check]:
    for name, variant in _VARIANTS.items():
        yield make_check(f"lower/{name}", "lower", _matches_portable, variant)
