"""Slots of recurrent state in the KV caches' own memory, so that the scheduler can move the split.

Slot `s` lies over the `blocks_per_slot` blocks from `1 + s * blocks_per_slot` on. Each state has
its place in that run in one of the caches' storages, whose layout stays as it is.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ferrule.backend.layout import Ints

from .protocol import Handover

_ALIGNMENT = 128  # bytes
_FLOAT = torch.float32.itemsize
_MAX_WASTE = 0.25  # of a slot, where states do not divide evenly among the storages


def blocks_per_slot(block_bytes: Sequence[int], slot_bytes: Sequence[int]) -> int:
    """The fewest that hold the states. Each has the sizes in the storages, and of the states."""
    _, ends = _pack(block_bytes, slot_bytes)
    return max(-(-end // size) for end, size in zip(ends, block_bytes, strict=True))


def is_thrifty(run_len: int, block_bytes: Sequence[int], slot_bytes: Sequence[int]) -> bool:
    return sum(slot_bytes) >= (1 - _MAX_WASTE) * run_len * sum(block_bytes)


class StateOverlay:
    def __init__(self, caches: Sequence[Tensor], block_bytes: Sequence[int]) -> None:
        """The first of `caches` lie in the storages of `block_bytes`, one in each."""
        self._block_bytes = block_bytes
        self._tables = [  # each [num_blocks, words]
            cache.new_empty(0, dtype=torch.int32)
            .set_(cache.untyped_storage())
            .view(-1, size // torch.int32.itemsize)
            for cache, size in zip(caches, block_bytes, strict=False)
        ]

    def states(self, shapes: Sequence[tuple[int, ...]], run_len: int) -> list[Tensor]:
        """Each is [num_slots, *shape], with gaps between its slots."""
        num_slots = (len(self._tables[0]) - 1) // run_len
        runs = [
            table[1 : 1 + num_slots * run_len].view(torch.float32).view(num_slots, -1)
            for table in self._tables
        ]
        places, _ = _pack(self._block_bytes, [_FLOAT * math.prod(shape) for shape in shapes])
        return [
            runs[storage].narrow(1, start // _FLOAT, math.prod(shape)).unflatten(1, shape)
            for (storage, start), shape in zip(places, shapes, strict=True)
        ]

    def hand_over(self, handover: Handover) -> None:
        """As integers, so that every bit is kept. The host does not wait."""
        sources, targets, cleared = map(self._indices, handover)
        for table in self._tables:
            if len(sources):
                table.index_copy_(0, targets, table.index_select(0, sources))
            if len(cleared):
                table.index_fill_(0, cleared, 0)

    def _indices(self, blocks: Ints) -> Tensor:
        """A copy from pageable memory has read its source by the time it returns."""
        index = torch.from_numpy(blocks.astype("int64"))
        return index.to(self._tables[0].device, non_blocking=True)


def _pack(
    block_bytes: Sequence[int], slot_bytes: Sequence[int]
) -> tuple[list[tuple[int, int]], list[int]]:
    """Each state's storage and offset in a run, and each storage's end. The largest go first."""
    places, ends = [(0, 0)] * len(slot_bytes), [0] * len(block_bytes)
    for state in sorted(range(len(slot_bytes)), key=lambda state: -slot_bytes[state]):
        size = -(-slot_bytes[state] // _ALIGNMENT) * _ALIGNMENT
        _, storage = min(((end + size) / block_bytes[i], i) for i, end in enumerate(ends))
        places[state] = storage, ends[storage]
        ends[storage] += size
    return places, ends
