"""Which block table and which cache tensor each layer uses.

All groups take their blocks from one pool, and a cache tensor serves one layer of each group. So a
block that a window lets go of is of use to any layer, and groups had best be of equal size.
"""

from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from ferrule.backend import CacheSpec

_MAX_GROUPS = 8  # each adds a block table to every step's upload


class CacheIndex(NamedTuple):
    """Which of `Batch.caches`, and which of `Setup.cache_groups`."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    group: int


class CacheMap:
    def __init__(self, layers: Sequence[CacheSpec], held: Container[int]) -> None:
        """Groups span all `layers`; tensors and indices only those `held` by this rank."""
        counts = Counter(layers)
        size = _group_size(list(counts.values()))
        self.groups = tuple(spec for spec, n in counts.items() for _ in range(-(-n // size)))
        self.tensors: list[CacheSpec] = []
        self.indices: dict[int, CacheIndex] = {}

        seen: Counter[CacheSpec] = Counter()
        tensor_of: dict[tuple[int, int, int], int] = {}
        for layer, spec in enumerate(layers):
            depth, offset = divmod(seen[spec], self.groups.count(spec))
            seen[spec] += 1
            if layer in held:
                key = (depth, spec.num_kv_heads, spec.head_dim)
                if key not in tensor_of:
                    tensor_of[key] = len(self.tensors)
                    self.tensors.append(spec)
                self.indices[layer] = CacheIndex(tensor_of[key], self.groups.index(spec) + offset)


def _group_size(counts: list[int]) -> int:
    """The one that leaves the fewest places empty, and makes the fewest groups of those."""

    def cost(size: int) -> tuple[int, int, int]:
        num_groups = sum(-(-count // size) for count in counts)
        return max(num_groups, _MAX_GROUPS), num_groups * size, num_groups

    return min(range(1, max(counts) + 1), key=cost)
