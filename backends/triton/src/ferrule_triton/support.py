"""Which layers the kernels can stand for."""

from typing import Any

from torch import nn

from ferrule.backend import (
    MLP,
    AdaptedEmbedding,
    AdaptedLinear,
    AdaptedMLP,
    AllReduce,
    AttentionSpec,
    Block,
    Decoder,
    Embedding,
    Experts,
    JoinedLinear,
    Linear,
    Norm,
    SelfAttention,
)

from .kernels.activation import ACTIVATIONS
from .kernels.routing import ROUTINGS

_LINEAR_FIELDS = "in_features out_features input_padding"
_KNOWN_FIELDS: dict[type, str] = {
    Decoder: "vocab_size hidden_size embedding_size learned_positions takes_embeddings "
    "has_final_norm soft_cap is_sharded starts_midway ends_midway",
    Embedding: "vocab_size hidden_size scale first_id",
    Block: "parallel_residual norms is_sharded has_adapted_mlp",
    SelfAttention: "num_heads scale cache rotary head_norm long_rotary",
    MLP: "activation gated",
    AdaptedMLP: "activation gated",
    AdaptedLinear: "in_features out_features widths num_slots rank",
    AdaptedEmbedding: "in_features out_features widths num_slots rank",
    Experts: "num_experts num_active hidden_size inner_size activation routing jitter",
    Linear: _LINEAR_FIELDS,
    JoinedLinear: _LINEAR_FIELDS,
    Norm: "kind size eps",
    AllReduce: "num_ranks",
}


def is_known(module: Any) -> bool:
    """It and all its parts are the core's own, and use nothing that the kernels lack."""
    kind, parts = type(module), list(module.children())
    if kind is nn.ModuleList:
        return all(map(is_known, parts))
    if kind not in _KNOWN_FIELDS or not module.spec.only_uses(*_KNOWN_FIELDS[kind].split()):
        return False
    if kind in (MLP, AdaptedMLP, Experts) and module.spec.activation not in ACTIVATIONS:
        return False
    if kind is Experts and module.spec.routing not in ROUTINGS:
        return False
    if kind is Norm and module.spec.kind not in ("rms", "layer"):
        return False
    if kind is SelfAttention and not (can_attend(module.spec) and _has_matching_norms(module)):
        return False
    if kind is Decoder:
        parts = [part for part in parts if type(part) is not nn.Identity]
    return all(map(is_known, parts))


def can_attend(spec: AttentionSpec) -> bool:
    rotaries = [rotary for rotary in (spec.rotary, spec.long_rotary) if rotary]
    return (
        spec.only_uses(*_KNOWN_FIELDS[SelfAttention].split())
        and spec.cache.only_uses("num_kv_heads", "head_dim", "window", "soft_cap")
        and all(rotary.only_uses("dim") for rotary in rotaries)
    )


def _has_matching_norms(attention: Any) -> bool:
    norms = attention.query_norm, attention.key_norm
    if all(type(norm) is Norm for norm in norms):
        is_even = (norms[0].bias is None) == (norms[1].bias is None)
        return is_even and norms[0].spec == norms[1].spec == attention.spec.head_norm
    return norms == (None, None)
