"""Accepting drafts on the device, so that the next step need not wait for the host.

The host plans that step as if every guess were accepted. A row's *lag* is the number that were not.
For each number in an upload that depends on a lag, the host sends its value in every case, and the
device picks one before the program starts. So programs and their buckets are those of any step.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Sampler, Transfers
from ferrule.backend.layout import Ints

from .inputs import StepInputs
from .protocol import Step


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
    """Its few small ops run eagerly between programs, and none waits for the device."""

    def __init__(self, sampler: Sampler, hidden: Tensor) -> None:
        """`hidden` has the drafter's state for each row of the sampler."""
        self._token_ids, self._hidden = sampler.last_token_ids, hidden
        self._guesses, self._lags = (
            sampler.setup.buffers.zeros((len(self._token_ids),), torch.int32) for _ in range(2)
        )

    def keep_guesses(self) -> None:
        """The step that verifies them samples into the same rows."""
        self._guesses.copy_(self._token_ids)

    def accept(self, step: Step, transfers: Transfers) -> None:
        """Set each row's lag, and give it the token and the state after its last right guess."""
        assert step.source_rows is not None
        starts, lengths = step.layout.query_starts[:-1], step.layout.query_lens - 1
        tokens = starts + np.minimum(np.arange(lengths.max() + 1)[:, None], lengths)
        table = np.vstack((lengths, step.source_rows[tokens]))
        sent = transfers.upload([table]).view(table.shape).long()
        num_guesses, own, rows = sent[0], sent[1], sent[1:]

        is_right = self._token_ids[rows[:-1]] == self._guesses[rows[1:]]
        num_accepted = is_right.cumprod(0).sum(0).minimum(num_guesses)
        last = rows.gather(0, num_accepted[None])[0]
        self._lags.index_copy_(0, own, (num_guesses - num_accepted).int())
        for kept in self._token_ids, self._hidden:
            kept.index_copy_(0, own, kept.index_select(0, last))

    def upload(
        self, transfers: Transfers, arrays: Sequence[Ints], step: Step, cases: Sequence[Cases]
    ) -> Tensor:
        """As `Transfers.upload`, with the case that holds in each cell that has several."""
        if not cases:
            return transfers.upload(arrays)
        assert step.lags
        size, tables = 0, list[Ints]()
        for array in arrays:
            tables += (
                np.column_stack((size + each.cells, step.lags.rows[each.seqs], each.values))
                for each in cases
                if each.array is array
            )
            size += array.size
        table = np.concatenate(tables, dtype=np.int32)

        sent = transfers.upload([*arrays, table])
        packed, on_device = sent[:size], sent[size:].view(table.shape)
        lags = self._lags.index_select(0, on_device[:, 1])
        picked = on_device[:, 2:].gather(1, lags[:, None].long())[:, 0]
        return packed.index_copy_(0, on_device[:, 0].long(), picked)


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
        indices = np.flatnonzero(most[seqs])
        lags = np.minimum(np.arange(most.max() + 1), most[seqs[indices], None])
        return cls(*(x.astype(np.int32) for x in (indices, seqs[indices], lags)))


def place_cases(step: Step, inputs: StepInputs[Ints]) -> Iterator[Cases]:
    """Of where the tokens lie: their positions, and their slots in the cache."""
    layout = step.layout
    tokens, seqs, lags = Lagging.among(step, np.arange(len(layout.positions), dtype=np.int32))
    for array in inputs.positions, inputs.rotary_rows, inputs.horizons:
        if array is not None:
            yield Cases(array, tokens, seqs, array[tokens, None] - lags)
    blocks, offsets = np.divmod(layout.positions[tokens, None] - lags, layout.block_size)
    for group, table in enumerate(layout.block_tables):
        slots = table[seqs[:, None], blocks] * layout.block_size + offsets
        yield Cases(inputs.plan["slots"], group * layout.bucket.num_tokens + tokens, seqs, slots)


def replay_cases(step: Step, inputs: StepInputs[Ints]) -> Iterator[Cases]:
    """Of where each sequence's tokens stop."""
    assert inputs.state_table is not None
    _, seqs, lags = Lagging.among(step, step.layout.query_starts[:-1])
    stops, width = inputs.state_table[seqs, 1:2], inputs.state_table.shape[1]
    yield Cases(inputs.state_table, seqs * width + 1, seqs, stops - lags)
