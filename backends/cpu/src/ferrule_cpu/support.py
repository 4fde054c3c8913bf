"""Which modules the native code computes exactly as their Python does."""

from torch import nn

from ferrule.backend import (
    MLP,
    Block,
    Decoder,
    Embedding,
    JoinedLinear,
    Linear,
    Norm,
    SelfAttention,
)

from . import _native

WEIGHT_FORMATS = frozenset({"dense", *_native.BlockFormat.__members__})

_FIELDS: dict[type, tuple[str, ...]] = {
    Embedding: ("vocab_size", "hidden_size"),
    Linear: ("in_features", "out_features"),
    JoinedLinear: ("in_features", "out_features"),
    Norm: ("kind", "size", "eps"),
    MLP: ("activation", "gated"),
    SelfAttention: ("num_heads", "scale", "cache", "rotary"),
    Block: ("parallel_residual",),
    Decoder: ("vocab_size", "hidden_size"),
}
_PARTS: dict[type, dict[str, type]] = {
    MLP: {"up": Linear, "down": Linear},
    SelfAttention: {"qkv": Linear, "out": Linear},
    Block: {"attention_norm": Norm, "attention": SelfAttention, "mlp_norm": Norm, "mlp": MLP},
    Decoder: {"embedding": Embedding, "norm": Norm, "head": Linear},
}


def is_supported(module: nn.Module, kind: type | None = None) -> bool:
    """Whether it and all its parts are known. A subclass may compute anything, so it is not."""
    if kind is None or (kind is Linear and type(module) is JoinedLinear):
        kind = type(module)
    return (
        type(module) is kind
        and kind in _FIELDS
        and _has_known_spec(module)
        and all(is_supported(getattr(module, name), k) for name, k in _PARTS.get(kind, {}).items())
    )


def can_attend(layer: SelfAttention) -> bool:
    spec = layer.spec
    return (
        spec.only_uses(*_FIELDS[SelfAttention])
        and spec.cache.only_uses("num_kv_heads", "head_dim", "window", "soft_cap")
        and (spec.rotary is None or spec.rotary.only_uses("dim"))
    )


def _has_known_spec(module: nn.Module) -> bool:
    match module:
        case Embedding() | Linear():
            is_known = module.weight.format in WEIGHT_FORMATS
        case JoinedLinear():
            is_known = all(type(part) is Linear and is_supported(part) for part in module.parts)
        case Norm():
            is_known = module.spec.kind in ("rms", "layer")
        case MLP():
            is_known = module.spec.activation in _native.Activation.__members__
        case SelfAttention():
            is_known = can_attend(module)
        case Block():
            is_known = True
        case Decoder():
            blocks = module.blocks
            is_known = len(blocks) > 0 and all(is_supported(block, Block) for block in blocks)
        case _:
            return False
    return is_known and module.spec.only_uses(*_FIELDS[type(module)])
