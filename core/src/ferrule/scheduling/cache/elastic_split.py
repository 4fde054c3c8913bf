"""Moving a hybrid's memory between KV blocks and slots of state.

Each slot lies over a run of blocks, and its memory is either the one or the others. The pool that
does not have it counts it as held. A slot goes to the blocks only if nobody holds it. Any run can
go to the slots, as the blocks in it that are in use move elsewhere. So only counts matter, and
nobody waits for a certain run.

Running and waiting sequences move the split. Cached prefixes do not, so with memory to spare it
returns to where it began.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ferrule.backend.layout import idle_layout
from ferrule.worker.protocol import MIN_SLOTS, Handover, Step, WorkerInfo

from .block_manager import BlockManager, Prefix
from .state_slots import StateSlots

# Blocks that an extra slot must leave for each running sequence, or one would soon be preempted.
_SPARE_BLOCKS = 16
_NONE = np.empty(0, np.int32)


class ElasticSplit:
    """Each change is sent at once, as a step. So it follows all steps that knew the old owner."""

    def __init__(
        self,
        info: WorkerInfo,
        blocks: BlockManager,
        states: StateSlots,
        pins: Collection[Prefix],
        execute: Callable[[Step], object],
    ) -> None:
        """`pins` is a live view of all the blocks that are held outside the tables."""
        self._blocks, self._states, self._pins, self._execute = blocks, states, pins, execute
        self._run_len, self._num_groups = info.blocks_per_slot, info.num_groups
        self._layout = idle_layout(info.limits.shape(1), info.block_size, info.num_groups)
        # [slot, blocks_per_slot] The spare slot has a run too.
        ids = 1 + np.arange((info.max_state_slots + 1) * self._run_len, dtype=np.int32)
        self._runs = ids.reshape(-1, self._run_len)
        self._home = states.num_slots = min(info.num_state_slots, info.max_state_slots)
        self._is_slot = np.arange(len(self._runs)) <= self._home
        blocks.pool.claim(range(1, (self._home + 1) * self._run_len + 1))
        states.pool.claim(range(self._home + 1, len(self._runs)))
        self._has_begun = False

    @property
    def num_spare_blocks(self) -> int:
        """For each group: those that are free, and those that free slots could become."""
        count = self._blocks.pool.num_free + self._num_spare_slots * self._run_len
        return count // self._num_groups

    def begin_step(self, num_running: int, *, is_calm: bool) -> None:
        """It `is_calm` if nobody waits."""
        if not self._has_begun:  # an earlier scheduler may have left states in any run
            self._has_begun = True
            self._send(Handover(_NONE, _NONE, self._runs[~self._is_slot].ravel()))
        num_slots, num_unneeded = self._states.num_slots, self._states.pool.num_free - MIN_SLOTS
        if self._blocks.num_free < 2 * num_running and num_unneeded > 0:
            self._give_slots(1)  # early, as drafts make do with the blocks that are free
        elif is_calm and num_slots > self._home and num_unneeded > num_slots // 4:
            self._give_slots(1)
        elif is_calm:
            self.regain_slots(1, num_running)

    def free_blocks(self) -> bool:
        """For a running sequence, if any slot can be spared."""
        if can_spare := self._num_spare_slots > 0:
            self._give_slots(1)
        return can_spare

    def make_room(
        self, prefix: Prefix, hit: Sequence[bytes], num_blocks: int, num_running: int
    ) -> bool:
        """For a sequence that lacks slots or blocks, if the other side has enough for both.

        Blocks may then have new ids, so the prefix must be found again.
        """
        num_lacking = self._blocks.num_lacking(prefix, num_blocks)
        num_slots = self._states.pool.num_free - MIN_SLOTS
        is_extra = num_slots < 0 and self._states.num_slots >= self._home
        margin = self._margin(num_running) if is_extra else 0
        if num_lacking + margin > num_slots * self._run_len:
            return False
        self._blocks.pool.touch(prefix.T)
        self._states.touch(hit)
        if num_slots < 0:
            self._take_slot()
        else:
            self._give_slots(-(-num_lacking // self._run_len))
        return True

    def regain_slots(self, count: int, num_running: int) -> None:
        """Up to so many of those that it began with, while a quarter of the blocks stay free."""
        states, pool = self._states, self._blocks.pool
        for _ in range(min(self._home - states.num_slots, count)):
            num_blocks = len(pool.ref_counts) - (states.num_slots + 1) * self._run_len
            if pool.num_free >= self._run_len + num_blocks // 4 + self._margin(num_running):
                self._take_slot()

    @property
    def _num_spare_slots(self) -> int:
        return min(self._states.pool.num_free, self._states.num_slots - MIN_SLOTS)

    def _margin(self, num_running: int) -> int:
        return num_running * _SPARE_BLOCKS * self._num_groups

    def _give_slots(self, count: int) -> None:
        slots = self._states.pool.allocate(count)
        self._is_slot[slots] = False
        self._states.num_slots -= count
        self._blocks.pool.release(blocks := self._runs[slots].ravel())
        self._send(Handover(_NONE, _NONE, blocks))

    def _take_slot(self) -> None:
        """The run with the fewest held blocks. Of equals the last, as it is used last."""
        is_held = (
            self._blocks.pool.ref_counts[1 : self._runs.size + 1].reshape(self._runs.shape) > 0
        )
        slot = len(self._runs) - 1 - int((is_held.sum(axis=1) + self._is_slot)[::-1].argmin())
        first = int(self._runs[slot, 0])
        sources, targets = self._blocks.claim(range(first, first + self._run_len), self._pins)
        self._is_slot[slot] = True
        self._states.num_slots += 1
        self._states.pool.release(np.array([slot], np.int32))
        self._send(Handover(sources, targets, _NONE))

    def _send(self, handover: Handover) -> None:
        """All copies to and from the host go first: the tiers know nothing of each other's."""
        tiers = [tier for tier in (self._blocks.host, self._states.host) if tier is not None]
        copies = [run for tier in tiers for run in tier.take(tier.num_queued)]
        if copies or any(map(len, handover)):
            self._execute(
                Step(
                    graph="handover",
                    layout=self._layout,
                    token_ids=_NONE,
                    logit_indices=_NONE,
                    num_logprobs=_NONE,
                    sample_rows=_NONE,
                    targets=_NONE,
                    handover=handover,
                    copies_before=copies,
                )
            )
