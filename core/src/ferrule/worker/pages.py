"""Where the paged caches lie in memory."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ferrule.backend import Attention, CacheSpec
from ferrule.models.caches import HeadShape, shape_of

_ALIGNMENT = 128  # bytes


class Pages:
    """A block belongs to one group at a time, so caches of different shapes can share its bytes.

    Attributes:
        block_bytes: What one block takes in each storage: the caches' own, or one for them all.
    """

    def __init__(self, attention: Attention, specs: Sequence[CacheSpec]) -> None:
        self._attention, self._specs = attention, specs
        self.block_bytes = list(map(attention.bytes_per_block, specs))
        self._places: list[tuple[CacheSpec, int]] = []
        if attention.overlays_caches and len(set(map(shape_of, specs))) > 1:
            ends: Counter[HeadShape] = Counter()
            for spec, size in zip(specs, self.block_bytes, strict=True):
                self._places.append((spec, ends[shape_of(spec)]))
                ends[shape_of(spec)] += -(-size // _ALIGNMENT) * _ALIGNMENT
            self.block_bytes = [max(ends.values())]

    def allocate(self, num_blocks: int) -> list[Tensor]:
        """The caches. The first of them lie in the storages of `block_bytes`, one in each."""
        if self._places:
            return self._attention.allocate_in_pages(self._places, self.block_bytes[0], num_blocks)
        return [self._attention.allocate(spec, num_blocks) for spec in self._specs]
