"""The experts that each cached token went to."""

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import ExpertIds, RoutedExperts, RouteLayout, WorkerInfo


class RoutedExpertsCache:
    """It has the slots of the KV cache and its host tier, and is written as they are, in order.

    So the ids go wherever a token's keys do: to a prefix hit, to other samples, to the host and
    back. The system gives it memory only as blocks are used.
    """

    def __init__(self, info: WorkerInfo, layout: RouteLayout) -> None:
        self._group, self._block_size = layout.group, info.block_size
        self._blocks = layout.zeros(info.num_blocks * info.num_groups + 1, info.block_size)
        self._pages = layout.zeros(info.num_host_pages + 1, info.block_size)

    def write(self, step: RoutedExperts) -> None:
        for is_load, blocks, pages, _ in step.copies:
            if is_load:
                self._blocks[blocks] = self._pages[pages]
            else:
                self._pages[pages] = self._blocks[blocks]
        self._blocks[np.divmod(step.slots, self._block_size)] = step.ids

    def read(self, tables: Ints, start: int, stop: int) -> ExpertIds:
        """Of these positions of a sequence with these [num_groups, num_blocks] tables."""
        indices, offsets = np.divmod(np.arange(start, stop), self._block_size)
        return self._blocks[tables[self._group, indices], offsets]
