"""Which modules the native code computes exactly as their Python does."""

from types import NoneType
from typing import Any

from torch import nn

from ferrule.backend import (
    MLP,
    AdaptedEmbedding,
    AdaptedLinear,
    AdaptedMLP,
    AllReduce,
    Block,
    Decoder,
    Embedding,
    Experts,
    JoinedLinear,
    Linear,
    Norm,
    SelfAttention,
)

from . import _native

WEIGHT_FORMATS = frozenset({"dense", *_native.BlockFormat.__members__})

_FIELDS: dict[type, str] = {
    Embedding: "vocab_size hidden_size scale first_id",
    Linear: "in_features out_features input_padding",
    JoinedLinear: "in_features out_features",
    AdaptedLinear: "in_features out_features widths num_slots rank",
    AdaptedEmbedding: "in_features out_features widths num_slots rank",
    Norm: "kind size eps",
    MLP: "activation gated",
    AdaptedMLP: "activation gated",
    Experts: "num_experts num_active hidden_size inner_size activation routing jitter",
    SelfAttention: "num_heads scale cache rotary head_norm long_rotary",
    AllReduce: "num_ranks",
    Block: "parallel_residual norms is_sharded has_adapted_mlp",
    Decoder: "vocab_size hidden_size embedding_size learned_positions takes_embeddings "
    "has_final_norm soft_cap is_sharded starts_midway ends_midway",
}
_PRODUCT = (Linear, JoinedLinear)


def is_supported(module: nn.Module) -> bool:
    """Whether it and all its parts are known. A subclass may compute anything, so it is not."""
    return type(module) in _FIELDS and _has_known_fields(module) and _has_known_parts(module)


def can_attend(layer: SelfAttention) -> bool:
    spec = layer.spec
    rotaries = [rotary for rotary in (spec.rotary, spec.long_rotary) if rotary]
    return (
        spec.only_uses(*_FIELDS[SelfAttention].split())
        and spec.cache.only_uses("num_kv_heads", "head_dim", "window", "soft_cap")
        and len(rotaries) <= 1
        and all(rotary.only_uses("dim") for rotary in rotaries)
    )


def _has_known_fields(module: Any) -> bool:
    return bool(module.spec.only_uses(*_FIELDS[type(module)].split()))


def _has_known_parts(module: nn.Module) -> bool:
    match module:
        case Embedding() | Linear():
            return module.weight.format in WEIGHT_FORMATS
        case JoinedLinear():
            parts: list[Any] = list(module.parts)
            return _are(parts, Linear) and not any(any(part.spec.input_padding) for part in parts)
        case AdaptedEmbedding():
            return _are([module.base], Embedding)
        case AdaptedLinear():
            return _are([module.base], *_PRODUCT)
        case Norm():
            return module.spec.kind in ("rms", "layer")
        case MLP() | AdaptedMLP():
            return module.spec.activation in _native.Activation.__members__ and _are(
                [module.up, module.down], *_PRODUCT, AdaptedLinear
            )
        case Experts():
            return (
                module.spec.activation in _native.Activation.__members__
                and module.spec.routing in _native.Routing.__members__
                and {module.up.format, module.down.format} <= WEIGHT_FORMATS
                and _are([module.router], *_PRODUCT)
            )
        case SelfAttention():
            head_norm = Norm if module.spec.head_norm else NoneType
            return (
                can_attend(module)
                and _are([module.qkv, module.out], *_PRODUCT, AdaptedLinear)
                and _are([module.query_norm, module.key_norm], head_norm)
            )
        case Block():
            return (
                module.spec.norms in ("before", "after", "around")
                and _are([module.attention], SelfAttention)
                and _are([module.mlp], MLP, AdaptedMLP, Experts)
                and _are([module.attention_norm, module.mlp_norm], Norm)
                and _are([module.attention_out_norm, module.mlp_out_norm], Norm, NoneType)
                and _are([module.reduce], AllReduce, NoneType)
            )
        case Decoder():
            spec = module.spec
            has_norm = spec.has_final_norm and not spec.ends_midway
            return (
                len(module.blocks) > 0
                and _are(list(module.blocks), Block)
                and (spec.starts_midway or _are([module.embedding], Embedding, AdaptedEmbedding))
                and (spec.ends_midway or _are([module.head], *_PRODUCT, AdaptedLinear))
                and _are([module.norm], Norm if has_norm else nn.Identity)
                and _are([module.positions], Embedding, NoneType)
                and _are([module.project_in, module.project_out], *_PRODUCT, NoneType)
                and _are([module.reduce], AllReduce, NoneType)
            )
    return type(module) is AllReduce


def _are(parts: list[Any], *kinds: type) -> bool:
    return all(
        type(part) in kinds and (type(part) in (NoneType, nn.Identity) or is_supported(part))
        for part in parts
    )
