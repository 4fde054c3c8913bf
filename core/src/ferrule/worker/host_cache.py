"""A worker's share of the cache in host memory: its size, and the copies that ride in steps."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ferrule.backend import HostPages, Setup, Transfers
from ferrule.backend.host import available_host_bytes

from .protocol import PageCopies, Step
from .ranks import Ranks
from .units import format_bytes

_TOKENS_PER_SNAPSHOT = 256  # a short turn, which leaves two of them, has about twice as many


class HostSize(NamedTuple):
    num_pages: int
    num_snapshots: int


def size_host_cache(
    total_bytes: int, page_bytes: int, slot_bytes: int | None, setup: Setup, ranks: Ranks
) -> HostSize:
    """`total_bytes` is for all the ranks of one replica together. Snapshots take up to half.

    `slot_bytes` is None if no rank has states. On a stage of a pipeline, either size may be 0.
    """
    place = setup.options.placement
    share = total_bytes // place.world_size
    if share < (least := page_bytes + (slot_bytes or 0)):
        what = "one block with its snapshot" if slot_bytes else "one block"
        raise ValueError(
            f"kv_offloading_size gives each rank {format_bytes(share)}, and {what} takes "
            f"{format_bytes(least)}; raise it (it is in GiB), or leave it out"
        )
    if (wanted := share * place.num_local_workers) > (free := available_host_bytes()):
        raise ValueError(
            f"kv_offloading_size takes {format_bytes(wanted)} of this machine's memory, and "
            f"{format_bytes(free)} is free; lower it (it is in GiB)"
        )
    num_snapshots = 0
    if slot_bytes is not None:
        turn_blocks = -(-_TOKENS_PER_SNAPSHOT // setup.block_size)
        turn_bytes = page_bytes * len(setup.cache_groups) * turn_blocks
        num_snapshots = ranks.fewest(max(share // (slot_bytes + max(slot_bytes, turn_bytes, 1)), 1))
        share -= num_snapshots * slot_bytes
    return HostSize(ranks.fewest(share // max(page_bytes, 1)), num_snapshots)


class HostCopier:
    def __init__(
        self, transfers: Transfers, block_bytes: list[int], slot_bytes: list[int], size: HostSize
    ) -> None:
        # By `PageCopies.of_states`: the pages, and the caches that they are for.
        self._tiers: dict[bool, tuple[HostPages, slice]] = {}
        if block_bytes:
            pages = transfers.host_pages(block_bytes, size.num_pages)
            self._tiers[False] = pages, slice(len(block_bytes))
        if slot_bytes:
            pages = transfers.host_pages(slot_bytes, size.num_snapshots)
            self._tiers[True] = pages, slice(-len(slot_bytes), None)
        self._copying: set[HostPages] = set()

    def begin_step(self, step: Step, caches: Sequence[Tensor]) -> None:
        self._start(step.copies_before, caches)
        self.finish()
        self._start(step.copies_beside, caches)

    def finish(self) -> None:
        while self._copying:
            self._copying.pop().wait()

    def _start(self, copies: list[PageCopies], caches: Sequence[Tensor]) -> None:
        for is_load, blocks, pages, of_states in copies:
            if of_states in self._tiers:
                host, own = self._tiers[of_states]
                self._copying.add(host)
                (host.load if is_load else host.save)(caches[own], blocks, pages)
