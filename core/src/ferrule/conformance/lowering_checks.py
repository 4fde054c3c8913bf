"""`Backend.lower`, on layers whose specs use the fields that a Llama leaves at their defaults."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import field, make_dataclass, replace
from functools import partial
from typing import Any

import torch

from ferrule.backend import BLOCK_FORMATS, Backend, Decoder, Options

from .check import Check, Unsupported, make_check, require
from .lowering_rig import Variant, lowered_logits
from .target import Target, open_backend

# A row's error, as a share of its logits. Kernels for a format may round inputs to 8 bits.
_TOLERANCES = {"dense": 0.04, "fp8": 0.2, **dict.fromkeys(BLOCK_FORMATS, 0.06)}
_SCALE_TOLERANCE = 0.02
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
    errors, tolerance = (
        (got - expected).norm(dim=1) / expected.norm(dim=1),
        _TOLERANCES[variant.format],
    )
    changes = {k: v for k, v in vars(variant).items() if v != getattr(Variant, k)}
    model = f"for a Llama with {changes or 'nothing changed'}"
    require(
        errors.max() <= tolerance,
        f"row {errors.argmax()} of the lowered decoder's logits is off by {errors.max():.0%} of "
        f"the portable one's (tolerance {tolerance:.0%}), {model}",
    )
    scale = (got * expected).sum() / expected.square().sum()  # rounding's errors cancel in it
    require(
        abs(scale - 1) <= _SCALE_TOLERANCE,
        f"the lowered decoder's logits are {scale:.3f} times the portable one's, {model}",
    )


class _LeftAlone(Exception):
    pass


def _declines(target: Target, name: str, later: Callable[[Any], Any]) -> None:
    """A later release may add a field to a spec, or a value to a field. `lower` must leave such a
    layer to its portable code: ask `spec.only_uses`, and list the values that a kernel handles."""

    def left_alone(*_: object) -> None:
        raise _LeftAlone

    def change(decoder: Decoder) -> None:
        layer: Any = decoder.get_submodule(f"blocks.1.{name}")
        layer.spec = later(layer.spec)
        layer.forward = left_alone

    with suppress(_LeftAlone):
        lowered_logits(open_backend(target), Variant(routing="softmax"), change)
        raise AssertionError(f"`lower` replaced a block's {name}, whose spec it cannot know")


def _with_new_field(spec: Any) -> Any:
    novelty = [("novelty", int, field(default=0))]
    later = make_dataclass("LaterSpec", novelty, bases=(type(spec),), frozen=True, kw_only=True)
    return later(**vars(spec), novelty=1)


_UNKNOWNS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "routing": ("mlp", partial(replace, routing="sigmoid")),
    "activation": ("mlp", partial(replace, activation="later")),
    "norm": ("mlp_norm", partial(replace, kind="later")),
    "linear-field": ("attention.out", _with_new_field),
    "rotary-field": ("attention", lambda spec: replace(spec, rotary=_with_new_field(spec.rotary))),
}


def checks() -> Iterator[Check]:
    for name, variant in _VARIANTS.items():
        yield make_check(f"lower/{name}", "lower", _matches_portable, variant)
    for name, unknown in _UNKNOWNS.items():
        yield make_check(f"lower/unknown/{name}", "lower", _declines, *unknown)
