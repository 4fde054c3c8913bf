"""What an op computes, as a frozen value. Nothing here imports torch.

A later release may add a field to a spec, whose default means "as before", or a value to a field.
So a backend lists the fields and values that a kernel handles, and leaves any other op alone.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True)
class Spec:
    def only_uses(self, *known: str, **choices: Collection[object]) -> bool:
        """Whether each of `choices` has a listed value, and all but the `known` their defaults."""
        return self.unknown_use(*known, **choices) is None

    def unknown_use(self, *known: str, **choices: Collection[object]) -> str | None:
        """The first `field=value` that fails `only_uses`."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name not in known and value not in choices.get(field.name, [field.default]):
                return f"{field.name}={value!r}"
        return None

    def __str__(self) -> str:
        given = [(f.name, x) for f in fields(self) if (x := getattr(self, f.name)) != f.default]
        return " ".join(str(x) if isinstance(x, Spec) else f"{name}={x}" for name, x in given)


@dataclass(frozen=True, kw_only=True)
class CacheSpec(Spec):
    """One layer's paged keys and values. The layers of a cache group have equal specs.

    Attributes:
        window: A token sees the last `window` tokens, itself included.
        soft_cap: Scaled scores become `soft_cap * tanh(score / soft_cap)`.
        is_chunked: The window does not slide: a token sees only those with the same
            `position // window`.
        latent_dim: A value is the first `latent_dim` channels of its key, so only keys are stored.
            Such a cache has one head.
        sees_ahead: A token also sees later ones, up to its entry in `Batch.horizons`.
    """

    num_kv_heads: int
    head_dim: int
    window: int | None = None
    soft_cap: float | None = None
    is_chunked: bool = False
    latent_dim: int | None = None
    sees_ahead: bool = False

    @property
    def token_width(self) -> int:
        """The numbers that are stored for a token."""
        return (1 if self.latent_dim else 2) * self.num_kv_heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    """Causal attention. A backend meets only the options that it lists in `features`.

    Attributes:
        num_heads: Query head `h` reads KV head `h // (num_heads // cache.num_kv_heads)`.
        group: Which of `Setup.cache_groups`, and so which block table. The core sets it.
        has_sinks: Each head's softmax has one more score, from `Attend.sinks`, with no value.
    """

    num_heads: int
    scale: float
    cache: CacheSpec
    group: int = 0
    has_sinks: bool = False

    @property
    def head_dim(self) -> int:
        return self.cache.head_dim

    @property
    def output_dim(self) -> int:
        """Of each head of the op's result."""
        return self.cache.head_dim

    @property
    def features(self) -> list[str]:
        """Those that a backend must declare to meet it."""
        needs = {
            "sliding_window": self.cache.window,
            "chunked_attention": self.cache.window and self.cache.is_chunked,
            "soft_cap": self.cache.soft_cap,
            "attention_sinks": self.has_sinks,
            "latent_attention": self.cache.latent_dim,
            "bidirectional_images": self.cache.sees_ahead,
        }
        return [feature for feature, is_needed in needs.items() if is_needed]


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Multi-head latent attention. A token's cache holds its latent, and then its rotary key.

    Attributes:
        key_dim, value_dim: Of the key and the value that each head makes of a latent.
    """

    key_dim: int
    value_dim: int

    @property
    def latent_dim(self) -> int:
        assert self.cache.latent_dim
        return self.cache.latent_dim

    @property
    def rotary_dim(self) -> int:
        return self.cache.head_dim - self.latent_dim

    @property
    def output_dim(self) -> int:
        return self.value_dim
