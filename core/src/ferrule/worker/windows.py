"""What a backend sees of the blocks that a window has left behind."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ferrule.backend import CacheSpec, Layout
from ferrule.backend.layout import Ints


def repeat_first_seen(
    layout: Layout, groups: Sequence[CacheSpec], max_lags: Ints | int = 0
) -> Layout:
    """The engine has freed those blocks, so each entry names a later, whole block of its sequence.

    A kernel that reads them and masks their scores then meets only numbers, as it always did.
    """
    past, size = layout.seq_lens - layout.query_lens - max_lags, layout.block_size
    if not past.any():
        return layout
    tables = layout.block_tables.copy()
    for table, spec in zip(tables, groups, strict=True):
        if spec.window:
            first = np.minimum((past + 1 - spec.window) // size, past // size - 1)
            columns = np.maximum(np.arange(first.max(initial=0)), first[:, None])
            table[:, : columns.shape[1]] = np.take_along_axis(table, columns, axis=1)
    return replace(layout, block_tables=tables)
