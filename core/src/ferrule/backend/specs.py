"""What each layer computes, as frozen values.

A later release may add a field to a spec. Its default always means "as before", so a backend
asks `spec.only_uses(...)` before it replaces a layer, and leaves the layer alone otherwise.
"""

from dataclasses import dataclass, fields
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Spec:
    def only_uses(self, *known: str) -> bool:
        """Whether every field but the `known` ones has its default."""
        return all(f.name in known or getattr(self, f.name) == f.default for f in fields(self))


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec(Spec):
    vocab_size: int
    hidden_size: int


@dataclass(frozen=True, kw_only=True)
class LinearSpec(Spec):
    in_features: int
    out_features: int


@dataclass(frozen=True, kw_only=True)
class NormSpec(Spec):
    kind: Literal["rms", "layer"]
    size: int
    eps: float


@dataclass(frozen=True, kw_only=True)
class RotarySpec(Spec):
    dim: int
    """The first `dim` channels of a head turn, channel `i` paired with `i + dim / 2`."""


@dataclass(frozen=True, kw_only=True)
class CacheSpec(Spec):
    """Layers with equal cache specs form a group, which has a block table of its own."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None
    """A token sees the last `window` tokens, itself included."""
    soft_cap: float | None = None
    """Scaled scores become `soft_cap * tanh(score / soft_cap)`."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    num_heads: int
    """Query head `h` reads KV head `h // (num_heads // cache.num_kv_heads)`."""
    scale: float
    cache: CacheSpec
    rotary: RotarySpec | None = None


@dataclass(frozen=True, kw_only=True)
class MLPSpec(Spec):
    activation: Activation
    gated: bool
    """The first product gives `[gate, up]`, and the second takes `activation(gate) * up`."""


@dataclass(frozen=True, kw_only=True)
class BlockSpec(Spec):
    parallel_residual: bool = False
    """The MLP reads the block's input, not the sum after attention."""


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(Spec):
    vocab_size: int
    hidden_size: int
