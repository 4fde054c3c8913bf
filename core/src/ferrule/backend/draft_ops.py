"""The small moves of values around a drafting worker's graphs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


class DraftOps:
    """Each is a few PyTorch ops. Where launches are dear, a backend may make it one kernel.

    Indices are int32. `accept` and `pick` run between programs, only with the feature
    "overlapped_drafts", and must not wait for the device. The others run inside programs.
    """

    def take_rows(self, kept: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return kept.index_select(0, rows).to(dtype)

    def put_rows(self, kept: Tensor, rows: Tensor, x: Tensor) -> None:
        """A row that is named twice may get anything."""
        kept.index_copy_(0, rows.long(), x.to(kept.dtype))

    def spread_logits(self, logits: Tensor, columns: Tensor) -> Tensor:
        """Those `columns` of each row. The one past its end is minus infinity."""
        return F.pad(logits, (0, 1), value=-math.inf).index_select(1, columns)

    def accept(
        self, drafts: Tensor, guesses: Tensor, token_ids: Tensor, hidden: Tensor, lags: Tensor
    ) -> None:
        """Count each draft's right guesses. All but `drafts` go by the sampler's row.

        A guess is right if all before it are, and the row before its own has sampled it. The
        sequence's row gets the number of the others as its lag, and the token and the hidden state
        of the last right guess's row.

        Args:
            drafts: [num_seqs, 2 + the most guesses] The number of guesses, the sequence's row, and
                each guess's row. Any rows follow those of a shorter draft.
        """
        num_guesses, rows = drafts[:, 0], drafts[:, 1:].long()
        is_right = token_ids[rows[:, :-1]] == guesses[rows[:, 1:]]
        num_accepted = is_right.cumprod(1).sum(1).minimum(num_guesses)
        own, last = rows[:, 0], rows.gather(1, num_accepted[:, None])[:, 0]
        lags.index_copy_(0, own, (num_guesses - num_accepted).int())
        for kept in token_ids, hidden:
            kept.index_copy_(0, own, kept.index_select(0, last))

    def pick(self, upload: Tensor, num_cells: int, num_lags: int, lags: Tensor) -> None:
        """Give some cells of an upload the values that they have at their rows' `lags`.

        The upload ends with the indices of those cells, then their rows, and then their
        [num_cells, num_lags] values.
        """
        table = upload[len(upload) - num_cells * (2 + num_lags) :].long()
        cells, rows, values = table.tensor_split((num_cells, 2 * num_cells))
        picked = values.view(num_cells, num_lags).gather(1, lags[rows, None].long())
        upload.index_copy_(0, cells, picked[:, 0].int())
