"""What each layer computes, as frozen values.

A later release may add a field to a spec. Its default always means "as before", so a backend
asks `spec.only_uses(...)` before it replaces a layer, and leaves the layer alone otherwise.
"""

from dataclasses import dataclass, fields
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Spec:
    def require(self, field: str, *known: object) -> None:
        """Raise unless `field` is one of `known`, for code that would take it for another."""
        if (value := getattr(self, field)) not in known:
            raise NotImplementedError(f"{field}={value!r} is none of {', '.join(map(str, known))}")

    def only_uses(self, *known: str) -> bool:
        """Whether every field but the `known` ones has its default."""
        return all(f.name in known or getattr(self, f.name) == f.default for f in fields(self))


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec(Spec):
    vocab_size: int
    hidden_size: int
    scale: float = 1.0
    first_id: int | None = None
    """The table is one rank's shard, which starts at this id. Other ids give zeros."""


@dataclass(frozen=True, kw_only=True)
class LinearSpec(Spec):
    in_features: int
    out_features: int
    input_padding: tuple[int, int] = (0, 0)
    """Zeros go before and after the input, as the weight is wider: a shard of whole blocks."""


@dataclass(frozen=True, kw_only=True)
class AdaptedLinearSpec(Spec):
    in_features: int
    out_features: int
    widths: tuple[int, ...]
    """The outputs of its parts, side by side, such as q, k and v. Each has its own `down`."""
    num_slots: int
    rank: int
    """A multiple of 8."""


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
    """The layers of a cache group have equal specs, and one block table."""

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
    head_norm: NormSpec | None = None
    """Each query and key head is normalised first. The layer does it, not `Attention.attend`."""
    long_rotary: RotarySpec | None = None
    """In place of `rotary`, for angles that depend on a sequence's length as well as a position.

    The layer turns the heads by the rows `Batch.rotary_rows` of its `long_cos_sin`.
    """


@dataclass(frozen=True, kw_only=True)
class MLPSpec(Spec):
    activation: Activation
    gated: bool
    """The first product gives `[gate, up]`, and the second takes `activation(gate) * up`."""


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(Spec):
    num_experts: int
    num_active: int
    """A token goes to the experts of highest score, the lowest first among equals."""
    hidden_size: int
    inner_size: int
    activation: Activation
    routing: Literal["softmax", "normalised", "sparse_mixer"]
    """An expert's share is a softmax of the scores of all experts, of the active ones, or of those
    not picked before it whose score is within a relative `2 * jitter` of its own."""
    jitter: float = 0.0


@dataclass(frozen=True, kw_only=True)
class AllReduceSpec(Spec):
    num_ranks: int


@dataclass(frozen=True, kw_only=True)
class BlockSpec(Spec):
    parallel_residual: bool = False
    """The MLP reads the block's input, not the sum after attention."""
    norms: Literal["before", "after", "around"] = "before"
    """On the inputs of attention and the MLP, on the sums, or on their inputs and outputs."""
    is_sharded: bool = False
    """Attention and the MLP give one rank's term, and `reduce` sums the terms."""
    has_adapted_mlp: bool = False
    """`mlp` is an `AdaptedMLP`, and so takes `Batch.adapter_slots` too."""


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(Spec):
    vocab_size: int
    hidden_size: int
    embedding_size: int | None = None
    """The width of the embedding and the head, which `project_in` and `project_out` bridge."""
    learned_positions: bool = False
    """The position's row of `positions` is added to the embedding."""
    takes_embeddings: bool = False
    """Where `Batch.is_embedded`, the row of `Batch.embeddings` replaces the token's."""
    has_final_norm: bool = True
    soft_cap: float | None = None
    """Logits become `soft_cap * tanh(logit / soft_cap)`."""
    is_sharded: bool = False
    """`reduce` sums the ranks' embeddings, and `vocab_size` is this rank's run of the logits."""
    starts_midway: bool = False
    """A later stage of a pipeline: `Batch.embeddings` is the first block's input."""
    ends_midway: bool = False
    """An earlier stage: it returns the last block's output, for all tokens."""
