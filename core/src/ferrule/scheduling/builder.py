"""A step while it is being filled: what still fits in it, and its arrays at the end."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import SPARE_SLOT, Ints, Layout
from ferrule.backend.shapes import Shape
from ferrule.worker.protocol import AdapterWrite, Admission, Image, ImageSpan, Step, WorkerInfo

from .bias import update_logit_masks
from .cache.block_manager import BlockManager
from .cache.state_slots import StateSlots
from .grammar.matchers import Matchers
from .sequences import NO_ROW, RunningBatch


class PendingStep(NamedTuple):
    """Whom each row of a step's result belongs to."""

    rows: NDArray[np.intp]
    generations: NDArray[np.int64]
    num_sampled: int
    """These come first. Then come the sampled tokens of each draft, or else the scored tokens."""
    draft_lens: list[int]
    deferred_rows: list[int]
    """With any, the step comes without biases. These rows' are due once all before it are back."""
    bucket: Shape
    collect_guesses: Callable[[], None] | None
    """If the host has not seen the drafts yet. It must be called before the step is waited for."""


class StepBuilder:
    def __init__(self, info: WorkerInfo, batch: RunningBatch) -> None:
        self._info, self._batch = info, batch
        self.decodes = np.empty(0, np.intp)
        self._drafts: dict[int, int] = {}  # guessed tokens, by row
        self._chunks: dict[int, int] = {}  # tokens, by row
        self._scored: list[tuple[int, int, range]] = []  # row, offset to token index, positions
        self.shape = Shape(0, 0, 0, 0, 0)
        self.admissions: list[Admission] = []
        self.adapter_writes: list[AdapterWrite] = []
        self.collect_guesses: Callable[[], None] | None = None
        self.prepares_guess = False
        """Whether the worker's drafter may be asked for a draft right after this step."""

    def __bool__(self) -> bool:
        return self.shape.num_tokens > 0

    @property
    def num_spare_tokens(self) -> int:
        return self._info.limits.max_num_tokens - self.shape.num_tokens

    @property
    def has_only_decodes(self) -> bool:
        return bool(self) and not self._chunks

    def add_decodes(self, rows: NDArray[np.intp]) -> None:
        """One token for each row, or for as many of the eldest as any bucket holds."""
        assert not self
        if not len(rows):
            return
        if not has_bucket(self._info, shape := self._decode_shape(rows)):
            rows = np.array(sorted(rows, key=lambda row: self._batch.sequences[row].sort_key))
            rows = rows[: self._most(len(rows), lambda count: self._decode_shape(rows[:count]))]
            shape = self._decode_shape(rows)
        self.decodes, self.shape = rows, shape

    def add_drafts(self, lengths: Ints, shape: Shape) -> None:
        """Each decode brings so many guesses, which follow its tokens in its row."""
        assert self.has_only_decodes
        rows, has_draft = self.decodes, lengths > 0
        self._drafts = dict(zip(rows[has_draft].tolist(), lengths[has_draft].tolist(), strict=True))
        self._chunks = {row: length + 1 for row, length in self._drafts.items()}
        self.decodes, self.shape = rows[~has_draft], shape
        for row, length in self._drafts.items():
            self._batch.lend(row, length)

    def room_for(self, start: int, stop: int, unscored: range) -> int:
        """How many of a sequence's positions from `start` to `stop` fit."""
        wanted = min(stop - start, self.num_spare_tokens)
        return self._most(wanted, lambda count: self._shape_with(start, start + count, unscored))

    def add_chunk(self, row: int, start: int, stop: int, unscored: range) -> None:
        if scored := _overlap(start, stop, unscored):
            self._scored.append((row, self.shape.num_tokens - start, scored))
        self._chunks[row] = stop - start
        self.shape = self._shape_with(start, stop, unscored)

    def commit(
        self, cache: BlockManager, states: StateSlots | None, matchers: Matchers
    ) -> tuple[Step, PendingStep]:
        """Build the step, and count its tokens as computed and its sampled tokens as pending.

        A row with a draft has one token pending, and nothing more computed until that returns,
        or until the scheduler runs ahead of it.
        """
        batch, block_size, block_tables = self._batch, self._info.block_size, cache.tables
        rows, query_lens = self.decodes, np.ones(len(self.decodes), np.int32)
        if self._chunks:
            rows = np.concatenate((rows, list(self._chunks)))
            query_lens = np.concatenate((query_lens, list(self._chunks.values())), dtype=np.int32)
        query_starts = np.zeros(len(rows) + 1, np.int32)
        query_lens.cumsum(out=query_starts[1:])
        seq_lens = batch.num_computed[rows] + query_lens

        token_rows = rows.repeat(query_lens)
        positions = (seq_lens - query_starts[1:]).repeat(query_lens)
        positions += np.arange(len(positions), dtype=np.int32)
        is_known = positions < batch.num_tokens[token_rows]
        if self._drafts:  # guesses follow the tokens that are pending
            is_known |= positions >= (batch.num_tokens + batch.num_pending)[token_rows]
        token_ids = np.where(is_known, batch.token_ids[token_rows, positions], ~token_rows)
        blocks, offsets = np.divmod(positions, block_size)
        bucket = self._info.buckets.bucket(self.shape)
        assert bucket
        layout = Layout(
            bucket=bucket,
            block_size=block_size,
            query_starts=query_starts,
            seq_lens=seq_lens,
            positions=positions,
            slots=block_tables[:, token_rows, blocks] * block_size + offsets,
            block_tables=block_tables[:, rows, : self.shape.max_seq_blocks],
        )

        is_sampled = seq_lens == batch.num_tokens[rows] + batch.num_pending[rows]
        logit_rows = sample_rows = rows[is_sampled]
        logit_indices, num_logprobs = (
            query_starts[1:][is_sampled] - 1,
            batch.num_logprobs[sample_rows],
        )
        targets = np.empty(0, np.int32)
        for row, offset, scored in self._scored:
            k = batch.sequences[row].request.prompt_logprobs or 0
            at = np.arange(scored.start, scored.stop, dtype=np.int32)
            logit_rows = np.append(logit_rows, np.full(len(at), row))
            logit_indices = np.append(logit_indices, at + offset)
            num_logprobs = np.append(num_logprobs, np.full_like(at, k))
            targets = np.append(targets, batch.token_ids[row, at + 1])

        due = sample_rows[seq_lens[is_sampled] >= batch.mask_due_at[sample_rows]].tolist()
        num_sampled, computed = len(sample_rows), seq_lens
        batch.num_pending[rows if self._drafts else sample_rows] += 1
        if self._drafts:  # every token samples
            due += (row for row in self._drafts if batch.sequences[row].request.is_biased)
            self._admit_guesses()
            drafted = [(row, *batch.loans[row]) for row in self._drafts]
            logit_rows, sample_rows = token_rows, np.concatenate((self.decodes, *drafted))
            logit_indices = np.arange(len(token_rows), dtype=np.int32)
            num_logprobs = batch.num_logprobs[token_rows]
            computed = np.where(is_sampled, seq_lens, seq_lens - query_lens)
        is_deferred = self._info.defers_sampling and any(
            batch.sequences[row].request_state.depends_on_last_token for row in due
        )
        before, beside = ([], []) if cache.host is None else cache.take_copies(layout)
        lags = batch.lags(rows) if self._info.overlaps_drafts else None
        state_slots = None
        if states:
            known_lens = seq_lens * (lags.most == 0) if lags else seq_lens
            state_slots = self._state_slots(states, rows, known_lens)
            if states.host is not None:
                states_before, states_beside = states.take_copies(state_slots)
                before, beside = before + states_before, beside + states_beside
        next_token_ids = None
        if self._info.has_drafter:
            next_token_ids = batch.token_ids[token_rows, positions + 1]
            next_token_ids[logit_indices[: len(sample_rows)]] = ~sample_rows
            batch.drafter_rows[:] = NO_ROW
            if self.prepares_guess:
                ready = rows if self._drafts else sample_rows
                batch.drafter_rows[ready] = ready
        step = Step(
            layout=layout,
            token_ids=token_ids.astype(np.int32),
            logit_indices=logit_indices,
            num_logprobs=num_logprobs,
            sample_rows=sample_rows.astype(np.int32),
            targets=targets,
            admissions=self.admissions,
            biases=update_logit_masks(batch, due, matchers) if due and not is_deferred else [],
            images=self._image_spans(rows, layout) if self._info.takes_images else [],
            adapter_slots=batch.adapter_slots[token_rows] if self._info.num_adapter_slots else None,
            state_slots=state_slots,
            next_token_ids=next_token_ids,
            prepares_guess=self.prepares_guess,
            lags=lags,
            adapter_writes=self.adapter_writes,
            copies_before=before,
            copies_beside=beside,
            rotary_rows=self._rotary_rows(rows, token_rows, layout)
            if self._info.rope_switch or self._info.has_mrope
            else None,
        )
        batch.num_computed[rows] = computed
        generations, draft_lens = batch.generations[logit_rows], list(self._drafts.values())
        return step, PendingStep(
            logit_rows,
            generations,
            num_sampled,
            draft_lens,
            due * is_deferred,
            bucket,
            self.collect_guesses,
        )

    def _admit_guesses(self) -> None:
        for row in self._drafts:
            for count, borrowed in enumerate(self._batch.loans[row], 1):
                self.admissions.append(self._batch.admission(row, borrowed, count))

    def _state_slots(self, states: StateSlots, rows: NDArray[np.intp], seq_lens: Ints) -> Ints:
        if not self._drafts:
            return states.advance(rows, seq_lens)
        count = len(self.decodes)
        trials = states.begin_trials(rows[count:])  # first, or one might evict what a decode reads
        if self._info.drops_trials:
            trials[:, 1] = SPARE_SLOT
        return np.concatenate((states.advance(rows[:count], seq_lens[:count]), trials))

    def _rotary_rows(
        self, rows: NDArray[np.intp], token_rows: NDArray[np.intp], layout: Layout
    ) -> Ints:
        """A row's offset counts all its images, so a token gives back those that it is not past."""
        rotary_rows = layout.positions + self._batch.rotary_offsets[token_rows]
        for seq, image in self._prompts_images(rows) if self._info.has_mrope else ():
            chunk = slice(*layout.query_starts[seq : seq + 2])
            rotary_rows[chunk][layout.positions[chunk] <= image.positions[-1]] += (
                image.rotary_saving
            )
        return rotary_rows

    def _image_spans(self, rows: NDArray[np.intp], layout: Layout) -> list[ImageSpan]:
        spans = []
        for seq, image in self._prompts_images(rows):
            start = self._batch.num_computed[rows[seq]]
            first, last = image.positions.searchsorted((start, layout.seq_lens[seq]))
            if first < last:
                tokens = image.positions[first:last] - start + layout.query_starts[seq]
                spans.append(ImageSpan(image, int(first), tokens))
        return spans

    def _prompts_images(self, rows: NDArray[np.intp]) -> Iterator[tuple[int, Image]]:
        """The images of the sequences that are still in their prompts, with each one's index."""
        batch = self._batch
        for seq in np.flatnonzero(batch.num_computed[rows] < batch.images_end[rows]).tolist():
            for image in batch.sequences[rows[seq]].request.images:
                yield seq, image

    def _decode_shape(self, rows: NDArray[np.intp]) -> Shape:
        blocks = self._batch.num_computed[rows] // self._info.block_size + 1
        return Shape(len(rows), len(rows), 1, int(blocks.max()), int(blocks.sum()))

    def _shape_with(self, start: int, stop: int, unscored: range) -> Shape:
        shape, blocks = self.shape, -(-stop // self._info.block_size)
        # Each position before the end of `unscored` is scored, and what comes after samples once.
        num_logits = len(_overlap(start, stop, unscored)) + (stop > unscored.stop)
        return Shape(
            shape.num_tokens + stop - start,
            shape.num_seqs + max(num_logits, 1),
            max(shape.max_query_len, stop - start),
            max(shape.max_seq_blocks, blocks),
            shape.num_blocks + blocks,
        )

    def _most(self, wanted: int, shape_of: Callable[[int], Shape]) -> int:
        return most_that_fit(wanted, lambda count: has_bucket(self._info, shape_of(count)))


def has_bucket(info: WorkerInfo, shape: Shape) -> bool:
    if shape.num_seqs > info.limits.max_num_seqs:
        return False
    return info.buckets.eager or info.buckets.bucket(shape) is not None


def most_that_fit(wanted: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `wanted` that fits, or 0."""
    if not wanted or fits(wanted):
        return wanted
    return bisect_left(range(1, wanted), True, key=lambda count: not fits(count))


def _overlap(start: int, stop: int, other: range) -> range:
    return range(max(start, other.start), min(stop, other.stop))
