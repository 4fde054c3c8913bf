"""Accepting drafts on the device, so that the next step need not wait for the host.

The host plans that step as if every guess were accepted. A row's *lag* is the number that were not.
For each number in an upload that depends on a lag, the host sends its value in every case, and the
device picks one before the program starts. So programs and their buckets are those of any step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Attention, DraftOps, Sampler, Transfers
from ferrule.backend.layout import Ints

from .inputs import StepInputs
from .protocol import Step, StepResult


class Cases(NamedTuple):
    """Some cells of one array of an upload.

    Attributes:
        cells: [n] Indices into the flattened array.
        seqs: [n] The sequence of the step on whose lag each depends.
        values: [n, num_lags]
    """

    array: Ints
    cells: Ints
    seqs: Ints
    values: Ints


class Acceptor:
    """Its ops run eagerly between programs, and none waits for the device."""

    def __init__(self, ops: DraftOps, sampler: Sampler, hidden: Tensor) -> None:
        """`hidden` has the drafter's state for each row of the sampler."""
        self._ops, self._token_ids, self._hidden = ops, sampler.last_token_ids, hidden
        self._guesses, self._lags = (
            sampler.setup.buffers.zeros((len(self._token_ids),), torch.int32) for _ in range(2)
        )
        self._download: list[Callable[[], list[Ints]]] = []  # that of the draft being made

    def warm_up(self, transfers: Transfers) -> None:
        """Accept a guess in the spare row, and pick by its lag, as a device may compile both."""
        spare_row = len(self._token_ids) - 1
        self._accept(transfers, np.array([[1, spare_row, spare_row]], np.int32))
        sent = transfers.upload([np.array([0, 0, spare_row, 0, 0], np.int32)])
        self._ops.pick(sent, 1, 2, self._lags)
        transfers.download([self._lags])()  # or later uploads might overtake these

    def note_guess(self, step: Step, transfers: Transfers) -> Callable[[], StepResult]:
        """A draft's guesses come back together after its last, with 0 for one that failed."""
        download = self._download
        if step.next_token_ids is None:
            self._guesses = self._token_ids.clone()  # the next step samples into the same rows
            download.append(cache(transfers.download([self._guesses])))
            self._download = []

        def wait() -> StepResult:
            """Only an interrupt leaves a draft without its last guess."""
            (guesses,) = download[0]() if download else [np.zeros(len(self._guesses), np.int32)]
            return StepResult(guesses[step.kept_rows], None)

        return wait

    def accept(self, step: Step, transfers: Transfers) -> None:
        """Set each row's lag, and give it the token and the state after its last right guess."""
        assert step.source_rows is not None
        starts, lengths = step.layout.query_starts[:-1, None], step.layout.query_lens[:, None] - 1
        tokens = starts + np.minimum(np.arange(lengths.max() + 1), lengths)
        self._accept(transfers, np.concatenate((lengths, step.source_rows[tokens]), axis=1))

    def upload(
        self, transfers: Transfers, arrays: Sequence[Ints], step: Step, cases: Sequence[Cases]
    ) -> Tensor:
        """As `Transfers.upload`, with the case that holds in each cell that has several."""
        if not cases:
            return transfers.upload(arrays)
        assert step.lags
        size, cells, seqs, values = 0, [], [], []
        for array in arrays:
            for each in cases:
                if each.array is array:
                    cells.append(size + each.cells)
                    seqs.append(each.seqs)
                    values.append(each.values)
            size += array.size
        rows = step.lags.rows[np.concatenate(seqs)]
        sent = transfers.upload([*arrays, np.concatenate(cells, dtype=np.int32), rows, *values])
        if len(rows):
            self._ops.pick(sent, len(rows), values[0].shape[1], self._lags)
        return sent[:size]

    def _accept(self, transfers: Transfers, drafts: Ints) -> None:
        sent = transfers.upload([drafts]).view(drafts.shape)
        self._ops.accept(sent, self._guesses, self._token_ids, self._hidden, self._lags)


class Lagging(NamedTuple):
    """Those of a step's tokens whose positions depend on a lag.

    Attributes:
        indices: [n] Their places among the tokens that were asked about.
        seqs: [n]
        lags: [n, num_lags] Each lag that a step's rows may have, as far as the token's own can.
    """

    indices: Ints
    seqs: Ints
    lags: Ints

    @classmethod
    def among(cls, step: Step, tokens: Ints) -> "Lagging":
        assert step.lags
        most = step.lags.most
        seqs = step.layout.query_starts.searchsorted(tokens, "right") - 1
        (indices,) = most[seqs].nonzero()
        seqs = seqs[indices]
        lags = np.minimum(np.arange(most.max() + 1), most[seqs, None], dtype=np.int32)
        return cls(indices.astype(np.int32), seqs.astype(np.int32), lags)


def place_cases(step: Step, inputs: StepInputs[Ints], attention: Attention) -> Iterator[Cases]:
    """Of where the tokens lie: their positions, and their slots in the cache."""
    layout, plan = step.layout, dict(inputs.plan)
    tokens, seqs, lags = Lagging.among(step, np.arange(len(layout.positions), dtype=np.int32))
    for array in inputs.positions, inputs.rotary_rows, inputs.horizons:
        if array is not None:
            yield Cases(array, tokens, seqs, array[tokens, None] - lags)
    for name, by_token in attention.position_cells(plan, layout).items():
        cells = by_token[tokens]
        yield Cases(plan[name], cells, seqs, plan[name].take(cells)[:, None] - lags)
    blocks, offsets = np.divmod(layout.positions[tokens, None] - lags, layout.block_size)
    for group, table in enumerate(layout.block_tables):
        slots = table[seqs[:, None], blocks] * layout.block_size + offsets
        yield Cases(plan["slots"], group * layout.bucket.num_tokens + tokens, seqs, slots)


def replay_cases(step: Step, inputs: StepInputs[Ints]) -> Iterator[Cases]:
    """Of where each sequence's tokens stop."""
    assert inputs.state_table is not None
    _, seqs, lags = Lagging.among(step, step.layout.query_starts[:-1])
    stops, width = inputs.state_table[seqs, 1:2], inputs.state_table.shape[1]
    yield Cases(inputs.state_table, seqs * width + 1, seqs, stops - lags)
