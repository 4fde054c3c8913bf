"""Which rows get a draft, and how long: whatever promises the most tokens for a step's time."""

from collections import deque
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import WorkerInfo

from ..builder import StepBuilder, most_that_fit
from ..cache.block_manager import BlockManager
from ..cache.state_slots import StateSlots
from ..sequences import NO_ROW, RunningBatch
from .acceptance import Acceptance
from .costs import StepCosts
from .drafter import Drafter
from .policy import DraftPolicy
from .proposer import NO_GUESS, Proposer

_MIN_GAIN = 1.05
_RESTS = (0, 0, 0, 0, 1, 1, 1, 1, 3, 3, 3, 3, 7, 7, 7, 7, 15)
"""Steps between tries, by the number of tries since a token was last accepted."""
_DRAFTER_RESTS = (0, 0, 0, 3, 7, 15, 31, 63)
"""A drafter always has a guess, so each try costs a part of a step. And its luck changes slowly."""
_DRAFTER_CREDIT = 12
"""Further tries with no rest, once it has been right: even a good one has runs of misses."""


class Speculation(NamedTuple):
    proposer: Proposer | Drafter
    max_tokens: int
    """Of one draft."""


class _Flight(NamedTuple):
    began: float
    num_rows: int
    """0 for a step with prompts."""
    num_draft_tokens: int


class Speculator(DraftPolicy):
    """While it rests, steps are scheduled as without it."""

    def __init__(
        self,
        speculation: Speculation,
        info: WorkerInfo,
        batch: RunningBatch,
        blocks: BlockManager,
        states: StateSlots | None,
    ) -> None:
        super().__init__(info, batch, blocks, states)
        self._proposer, self._max_tokens = speculation
        is_drafter = isinstance(self._proposer, Drafter)
        self._rests = _DRAFTER_RESTS if is_drafter else _RESTS
        self._credit = _DRAFTER_CREDIT if is_drafter else 0
        self._acceptance, self._costs = Acceptance(batch), StepCosts()
        self._flights: deque[_Flight] = deque()
        self._landed_at = 0.0
        self._num_vain_tries = self._rest = 0

    def must_wait(self) -> bool:
        """Whether the steps in flight must come back first, as drafts follow the last token.

        In a pipeline each row waits for its own token anyway.
        """
        if not self._flights or self._info.num_stages > 1:
            return False
        if self._batch.loans:
            return True
        if self._rest or self.overlaps() or not self._costs.knows_plain(len(self._batch.sequences)):
            return False
        rows = np.flatnonzero(self._batch.max_len)
        return bool(self._choose(rows, *self._prospects(rows)).any())

    def overlaps(self) -> bool:
        is_on_device = self._info.overlaps_drafts and isinstance(self._proposer, Drafter)
        return is_on_device and not self._batch.needs_host.any()

    def extend(self, builder: StepBuilder) -> None:
        began, rows = perf_counter(), builder.decodes
        if not builder.has_only_decodes:
            self._costs.forget_plain()  # the contexts are about to change
            if not len(rows):
                self._num_vain_tries, self._rest = min(self._num_vain_tries, 0), 0
            self._flights.append(_Flight(began, 0, 0))
            return
        if self._rest:
            self._rest -= 1
        elif self._costs.knows_plain(len(rows)):
            self._rest = self._rests[min(max(self._num_vain_tries, 0), len(self._rests) - 1)]
            self._num_vain_tries += 1
            if not self._flights or self._info.num_stages > 1 or self.overlaps():
                self._add_drafts(builder, rows)
        self._flights.append(_Flight(began, len(rows), builder.shape.num_tokens - len(rows)))
        # After a prompt, a plain step must come back first.
        builder.prepares_guess = not self._rest and all(each.num_rows for each in self._flights)

    def note_draft(self, row: int, length: int, num_accepted: int) -> None:
        self._acceptance.add(row, num_accepted, min(num_accepted + 1, length))
        if num_accepted:
            self._num_vain_tries, self._rest = -self._credit, 0

    def note_end(self, row: int) -> None:
        self._proposer.remember(self._batch, row)

    def note_result(self) -> None:
        """A step that begins or ends a run of overlapped ones says little about their pace."""
        flight, now = self._flights.popleft(), perf_counter()
        if flight.num_rows and (flight.began < self._landed_at) == bool(self._flights):
            seconds = now - max(flight.began, self._landed_at)
            self._costs.add(flight.num_rows, flight.num_draft_tokens, seconds)
        self._landed_at = now

    def _add_drafts(self, builder: StepBuilder, rows: NDArray[np.intp]) -> None:
        batch, proposer = self._batch, self._proposer
        chances, lengths = self._prospects(rows)
        if isinstance(proposer, Drafter):
            if self._rest:  # one guess tells whether the rests should end
                lengths = np.minimum(lengths, 1)
            self._add_own_drafts(proposer, builder, rows, self._choose(rows, chances, lengths))
            return
        if not proposer.is_cheap:
            lengths = self._choose(rows, chances, lengths)
        if not len(asked := np.flatnonzero(lengths)):
            return
        guesses = proposer.propose(batch, rows[asked], lengths[asked])
        lengths[asked] = np.minimum(lengths[asked], (guesses != NO_GUESS).sum(1))
        if proposer.is_cheap:
            lengths = self._choose(rows, chances, lengths)
        if not lengths.any():
            return
        at, offsets = np.nonzero(np.arange(guesses.shape[1]) < lengths[asked, None])
        owners = rows[asked[at]]
        batch.token_ids[owners, batch.num_tokens[owners] + offsets] = guesses[at, offsets]
        self._make_room(builder, rows, lengths)

    def _add_own_drafts(
        self, drafter: Drafter, builder: StepBuilder, rows: NDArray[np.intp], lengths: Ints
    ) -> None:
        """The host waits for the guesses only if it must make a bias or a history of them."""
        if not len(drafted := rows[lengths > 0]):
            return
        self._make_room(builder, rows, lengths)
        collect = drafter.launch(self._batch, self._blocks, drafted)
        if self._batch.needs_host[drafted].any():
            collect()
        else:
            builder.collect_guesses = collect

    def _prospects(self, rows: NDArray[np.intp]) -> tuple[NDArray[np.float64], Ints]:
        """Each row's acceptance, and its longest draft."""
        batch = self._batch
        chances = self._acceptance.chances(rows) * batch.may_draft[rows]
        if isinstance(self._proposer, Drafter):
            chances = chances * (batch.drafter_rows[rows] != NO_ROW)
        room = batch.max_len[rows] - batch.num_tokens[rows] - batch.num_pending[rows] - 1
        return chances, np.maximum(np.minimum(room, self._max_tokens), 0) * (chances > 0)

    def _choose(self, rows: NDArray[np.intp], chances: NDArray[np.float64], limits: Ints) -> Ints:
        """The drafts' lengths. Tokens are taken likeliest first, as far as it pays."""
        if not limits.any():
            return limits
        owners, offsets = np.nonzero(np.arange(limits.max()) < limits[:, None])
        worths = chances[owners] ** (offsets + 1)
        order = (-worths).argsort(kind="stable")
        costs = self._costs.relative(len(rows), np.arange(1, len(order) + 1))
        gains = (1 + worths[order].cumsum() / len(rows)) / costs

        def lengths(count: int) -> Ints:
            return np.bincount(owners[order[:count]], minlength=len(rows)).astype(np.int32)

        def best(most: int) -> int:
            return int(gains[:most].argmax()) + 1 if gains[:most].max(initial=0) > _MIN_GAIN else 0

        return lengths(best(most_that_fit(best(len(order)), lambda n: self._fit(rows, lengths(n)))))
