"""Which block table and which cache tensor each layer uses.

All groups take their blocks from one pool, and a cache tensor serves one layer of each group. So a
block that a window lets go of is of use to any layer, and groups had best be of equal size.
Where layers' heads differ in shape, that is their size in bytes.
"""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ferrule.backend import CacheSpec

_MAX_GROUPS = 8  # for each shape of heads; each adds a block table to every step's upload

HeadShape = tuple[int, int, int | None]


def shape_of(spec: CacheSpec) -> HeadShape:
    """Equal for layers that can use one tensor."""
    return spec.num_kv_heads, spec.head_dim, spec.latent_dim


class CacheIndex(NamedTuple):
    """Which of `Batch.caches`, and which of `Setup.cache_groups`."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    group: int


class CacheMap:
    def __init__(
        self,
        layers: Sequence[CacheSpec],
        held: Container[int],
        firsts: Sequence[CacheSpec] | None = None,
    ) -> None:
        """Groups span all `layers`; tensors and indices only those `held` by this rank.

        `firsts` are the same layers on the first rank. They size the groups, so that ranks agree.
        """
        firsts = firsts or layers
        own, counts = dict(zip(firsts, layers, strict=True)), _count_groups(Counter(firsts))
        kinds = [first for first, count in counts.items() for _ in range(count)]
        self.groups = tuple(own[first] for first in kinds)
        self.tensors: list[CacheSpec] = []
        self.indices: dict[int, CacheIndex] = {}

        seen: Counter[CacheSpec] = Counter()
        tensor_of: dict[tuple[int, HeadShape], int] = {}
        for layer, (spec, first) in enumerate(zip(layers, firsts, strict=True)):
            depth, offset = divmod(seen[first], counts[first])
            seen[first] += 1
            if layer in held:
                key = (depth, shape_of(spec))
                if key not in tensor_of:
                    tensor_of[key] = len(self.tensors)
                    self.tensors.append(spec)
                self.indices[layer] = CacheIndex(tensor_of[key], kinds.index(first) + offset)


def _count_groups(num_layers: Mapping[CacheSpec, int]) -> dict[CacheSpec, int]:
    """For the size of page that leaves the least empty: in all, and then where no window frees."""
    most = _MAX_GROUPS * len(set(map(shape_of, num_layers)))

    def counts(page: int) -> dict[CacheSpec, int]:
        return {spec: -(-n // (page // spec.token_width)) for spec, n in num_layers.items()}

    def cost(page: int) -> tuple[int, ...]:
        groups = counts(page)
        total, lasting = sum(groups.values()), sum(groups[x] for x in groups if not x.window)
        return max(total, most), total * page, lasting * page, total

    widest = max(spec.token_width for spec in num_layers)
    pages = {x.token_width * size for x, n in num_layers.items() for size in range(1, n + 1)}
    return counts(min((page for page in sorted(pages) if page >= widest), key=cost))
