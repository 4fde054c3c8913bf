"""The host's memory as a second tier of the cache, for a backend with the feature "host_cache"."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .buffers import HOST
from .layout import Ints
from .setup import Setup

_WORD = torch.int32
_SLAB_BYTES = 2**28  # a power of two, which an allocator of pinned memory would round it up to
_MIN_SLAB_PAGES = 8  # so that little is lost to that rounding where pages are large
_STAGED_BYTES = 2**26


class HostPages:
    """A page holds the bytes of one block of every cache, whatever they mean.

    A second instance takes the recurrent states as its caches, and their slots as blocks.

    The default copies at once. To copy beside the steps, a backend pins the pages, runs `save`
    and `load` on a stream of their own, and implements `wait`.
    """

    pins_memory: bool = False

    def __init__(self, setup: Setup, block_bytes: Sequence[int], num_pages: int) -> None:
        """`block_bytes` has the size of a block in each cache."""
        self.setup = setup
        self._widths = [size // _WORD.itemsize for size in block_bytes]
        page_bytes, width = sum(block_bytes), sum(self._widths)
        slab_bytes = max(_SLAB_BYTES, 1 << (_MIN_SLAB_PAGES * page_bytes - 1).bit_length())
        self._slab_len = slab_bytes // page_bytes
        lengths = (min(self._slab_len, num_pages - n) for n in range(0, num_pages, self._slab_len))
        self._slabs = [
            torch.empty((length, width), dtype=_WORD, device=HOST, pin_memory=self.pins_memory)
            for length in lengths
        ]
        # Blocks are gathered on the device, so that a page crosses in one piece.
        num_staged = min(max(_STAGED_BYTES // page_bytes, 1), num_pages)
        self._staged = setup.buffers.zeros((num_staged, width), _WORD)

    def save(self, caches: Sequence[Tensor], blocks: Ints, pages: Ints) -> None:
        """Copy blocks to distinct pages, after all the steps and copies that came before."""
        tables, size = self._tables(caches), len(self._staged)
        for start, index in zip(range(0, len(pages), size), self._indices(blocks), strict=True):
            staged = self._staged[: len(index)]
            torch.cat([table.index_select(0, index) for table in tables], 1, out=staged)
            for row, page in zip(staged, pages[start : start + size].tolist(), strict=True):
                self._page(page).copy_(row, non_blocking=self.pins_memory)

    def load(self, caches: Sequence[Tensor], blocks: Ints, pages: Ints) -> None:
        """Copy pages to distinct blocks, in the same order."""
        tables, size = self._tables(caches), len(self._staged)
        for start, index in zip(range(0, len(pages), size), self._indices(blocks), strict=True):
            staged = self._staged[: len(index)]
            for row, page in zip(staged, pages[start : start + size].tolist(), strict=True):
                row.copy_(self._page(page), non_blocking=self.pins_memory)
            for table, part in zip(tables, staged.split(self._widths, 1), strict=True):
                table.index_copy_(0, index, part)

    def wait(self) -> None:
        """Have later steps run after the copies so far. Those before it only read saved blocks."""

    def _tables(self, caches: Sequence[Tensor]) -> list[Tensor]:
        return [self._table(cache, n) for cache, n in zip(caches, self._widths, strict=True)]

    def _table(self, cache: Tensor, width: int) -> Tensor:
        """View it as [num_blocks, words]: its whole storage, with any scales in its gaps."""
        if cache.dtype == torch.float32 and cache[0].numel() == width and cache[0].is_contiguous():
            return cache.flatten(1).view(_WORD)  # but a state may have a part of another's
        return self._staged.new_empty(0).set_(cache.untyped_storage()).view(-1, width)

    def _indices(self, blocks: Ints) -> tuple[Tensor, ...]:
        index = torch.from_numpy(blocks.astype("int64"))
        index = index.pin_memory() if self.pins_memory else index
        return index.to(self.setup.device, non_blocking=self.pins_memory).split(len(self._staged))

    def _page(self, page: int) -> Tensor:
        slab, row = divmod(page, self._slab_len)
        return self._slabs[slab][row]
