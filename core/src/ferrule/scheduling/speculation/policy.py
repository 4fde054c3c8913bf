"""What the scheduler asks about drafts, and the room that any draft needs."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints
from ferrule.backend.shapes import Shape
from ferrule.worker.protocol import WorkerInfo

from ..builder import StepBuilder, has_bucket
from ..cache.block_manager import BlockManager
from ..cache.state_slots import StateSlots
from ..sequences import RunningBatch


class DraftPolicy(ABC):
    """Decides which rows get a draft. Only steps of decodes get any."""

    def __init__(
        self, info: WorkerInfo, batch: RunningBatch, blocks: BlockManager, states: StateSlots | None
    ) -> None:
        self._info, self._batch, self._blocks, self._states = info, batch, blocks, states

    @abstractmethod
    def must_wait(self) -> bool:
        """Whether a step in flight must come back before the next is scheduled."""

    def overlaps(self) -> bool:
        """Whether drafts may now follow steps in flight, and steps follow drafts in flight."""
        return False

    @abstractmethod
    def extend(self, builder: StepBuilder) -> None:
        """Add drafts to a step that is otherwise complete, if they pay."""

    @abstractmethod
    def note_draft(self, row: int, length: int, num_accepted: int) -> None:
        """Before the row has got the draft's tokens."""

    def note_end(self, row: int) -> None:  # noqa: B027
        """The sequence in that row is about to end."""

    def note_result(self) -> None:  # noqa: B027
        """The oldest step in flight has come back."""

    def _fit(self, rows: NDArray[np.intp], lengths: Ints) -> bool:
        """Every other row keeps a free block, which is all that it can need until these return."""
        if self._states and np.count_nonzero(lengths) > self._states.pool.num_free:
            return False
        shape, num_blocks = self._sizes(rows, lengths)
        num_new = np.maximum(num_blocks - self._blocks.num_blocks[rows], 0).sum()
        num_spare = max(self._blocks.num_free - (len(self._batch.sequences) - 1), 0)
        has_room = num_new <= num_spare and lengths.sum() <= self._batch.num_lendable
        return bool(has_room) and has_bucket(self._info, shape)

    def _make_room(self, builder: StepBuilder, rows: NDArray[np.intp], lengths: Ints) -> None:
        shape, num_blocks = self._sizes(rows, lengths)
        while len(short := rows[self._blocks.num_blocks[rows] < num_blocks]):
            self._blocks.grow(short)
        builder.add_drafts(lengths, shape)

    def _sizes(self, rows: NDArray[np.intp], lengths: Ints) -> tuple[Shape, Ints]:
        """The step's shape, in which each token has a row of logits, and each row's blocks."""
        blocks = (self._batch.num_computed[rows] + lengths) // self._info.block_size + 1
        size, longest = len(rows) + int(lengths.sum()), 1 + int(lengths.max())
        return Shape(size, size, longest, int(blocks.max()), int(blocks.sum())), blocks
