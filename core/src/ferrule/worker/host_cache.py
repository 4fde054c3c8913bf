"""A worker's share of the cache in host memory: its size, and the copies that ride in steps."""

from collections.abc import Sequence

from torch import Tensor

from ferrule.backend import HostPages, Placement
from ferrule.backend.host import available_host_bytes

from .protocol import PageCopies, Step
from .units import format_bytes


def count_host_pages(total_bytes: int, page_bytes: int, placement: Placement) -> int:
    """`total_bytes` is for all the ranks of one replica together."""
    share = total_bytes // placement.world_size
    if share < page_bytes:
        raise ValueError(
            f"kv_offloading_size gives each rank {format_bytes(share)}, and one block takes "
            f"{format_bytes(page_bytes)}; raise it (it is in GiB), or leave it out"
        )
    if (wanted := share * placement.num_local_workers) > (free := available_host_bytes()):
        raise ValueError(
            f"kv_offloading_size takes {format_bytes(wanted)} of this machine's memory, and "
            f"{format_bytes(free)} is free; lower it (it is in GiB)"
        )
    return share // page_bytes


class HostCopier:
    def __init__(self, pages: HostPages) -> None:
        self._pages, self._is_copying = pages, False

    def begin_step(self, step: Step, caches: Sequence[Tensor]) -> None:
        self._start(step.copies_before, caches)
        self.finish()
        self._start(step.copies_beside, caches)

    def finish(self) -> None:
        if self._is_copying:
            self._pages.wait()
            self._is_copying = False

    def _start(self, copies: list[PageCopies], caches: Sequence[Tensor]) -> None:
        for is_load, blocks, pages in copies:
            self._is_copying = True
            (self._pages.load if is_load else self._pages.save)(caches, blocks, pages)
