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
    """

    num_kv_heads: int
    head_dim: int
    window: int | None = None
    soft_cap: float | None = None


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    """Causal attention. A backend meets only the options that it lists in `features`.

    Attributes:
        num_heads: Query head `h` reads KV head `h // (num_heads // cache.num_kv_heads)`.
        group: Which of `Setup.cache_groups`, and so which block table. The core sets it.
    """

    num_heads: int
    scale: float
    cache: CacheSpec
    group: int = 0

    @property
    def head_dim(self) -> int:
        return self.cache.head_dim
