"""Guessing with the worker's own drafter: an MTP layer, or an EAGLE-3 head.

After each step the worker runs the drafter over the same tokens, which fills its cache and leaves
its hidden state in each row that sampled. A guess is then one small step. It is sampled with the
noise that the target will meet, into the row that is lent for it. So the step that verifies a draft
can take its guesses as `~row`, and follow at once.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import SPARE_SLOT, Ints, Layout
from ferrule.backend.shapes import Shape
from ferrule.worker.protocol import Executor, Step

from ..cache.block_manager import BlockManager
from ..sequences import RunningBatch


class Drafter:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._info = executor, executor.info

    def launch(
        self, batch: RunningBatch, blocks: BlockManager, rows: NDArray[np.intp]
    ) -> Callable[[], None]:
        """Start the drafts of rows that have their loans and blocks, and return what collects them.

        Until then `batch` has a placeholder for each guess. By then all earlier steps must be back.
        """
        lengths = [len(batch.loans[row]) for row in rows.tolist()]
        sources, launched = batch.drafter_rows[rows], []
        places = batch.num_tokens[rows] + batch.num_pending[rows]
        for index in range(longest := max(lengths)):
            if index in lengths:
                goes_on = np.array(lengths) > index
                rows, places, sources = rows[goes_on], places[goes_on], sources[goes_on]
                lengths = [length for length in lengths if length > index]
            borrowed = np.array([batch.loans[row][index] for row in rows.tolist()], np.int32)
            step = self._step(batch, blocks, rows, places, sources, borrowed, longest > index + 1)
            launched.append((rows, batch.generations[rows], self._executor.execute(step)))
            batch.token_ids[rows, places] = ~borrowed
            places, sources = places + 1, borrowed

        def collect() -> None:
            for index, (rows, generations, wait) in enumerate(launched):
                guesses = np.maximum(wait().token_ids[: len(rows)], 0)  # the device's 0 for NaN
                is_there = batch.generations[rows] == generations
                rows = rows[is_there]
                batch.token_ids[rows, batch.num_tokens[rows] + index] = guesses[is_there]

        return collect

    def remember(self, batch: RunningBatch, row: int) -> None:
        pass

    def forget(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _step(
        self,
        batch: RunningBatch,
        blocks: BlockManager,
        rows: NDArray[np.intp],
        places: Ints,
        sources: Ints,
        borrowed: Ints,
        has_more: bool,
    ) -> Step:
        """The drafter caches a token one position early, beside the hidden state that led to it."""
        info, count = self._info, len(rows)
        positions, seqs = places - 1, np.arange(count + 1, dtype=np.int32)
        last_blocks, offsets = np.divmod(positions, info.block_size)
        past = last_blocks.tolist()
        shape = Shape(count, count, 1, max(past) + 1, sum(past) + count)
        bucket = info.buckets.bucket(shape)
        assert bucket, "that of the whole draft covers it"
        layout = Layout(
            bucket=bucket,
            block_size=info.block_size,
            query_starts=seqs,
            seq_lens=places,
            positions=positions,
            slots=blocks.tables[:, rows, last_blocks] * info.block_size + offsets,
            block_tables=blocks.tables[:, rows, : shape.max_seq_blocks],
        )
        before, beside = ([], []) if blocks.host is None else blocks.take_copies(layout)
        return Step(
            graph="draft_head",
            layout=layout,
            token_ids=np.zeros(count, np.int32),
            logit_indices=seqs[:-1],
            num_logprobs=np.full(count, -1, np.int32),
            sample_rows=rows.astype(np.int32),
            targets=np.empty(0, np.int32),
            rotary_rows=layout.positions + batch.rotary_offsets[rows],
            state_slots=np.full((count, 2), SPARE_SLOT, np.int32),
            kept_rows=borrowed,
            source_rows=sources,
            next_token_ids=~borrowed if has_more else None,
            lags=batch.lags(rows),
            copies_before=before,
            copies_beside=beside,
        )
