"""All that forbids or favours a token, as one bias on the logits.

That is `logit_bias`, `allowed_token_ids`, `bad_words`, `min_tokens` and a grammar's mask.
"""

import numpy as np

from ferrule.worker.protocol import Bias

from .grammar.matchers import Mask, Matchers
from .row_bias import RowBias
from .sequences import NEVER, Rows


def review_biases(rows: Rows, due: list[int], matchers: Matchers) -> list[Bias]:
    """The biases for the draws that these rows were last given, where they have changed."""
    constrained = [row for row in due if rows.sequences[row].job.request.grammar]
    masks = matchers.masks([_take_news(rows, row) for row in constrained])
    by_row = dict(zip(constrained, masks, strict=True))
    return [bias for row in due if (bias := _review(rows, row, by_row.get(row)))]


def _take_news(rows: Rows, row: int) -> tuple[int, int, list[int]]:
    sequence = rows.sequences[row]
    token_ids = rows.tokens(row)[sequence.job.prompt_len + sequence.num_matched :].tolist()
    sequence.num_matched += len(token_ids)
    return sequence.job.arrival, sequence.index, token_ids


def _review(rows: Rows, row: int, mask: Mask | str | None) -> Bias | None:
    sequence = rows.sequences[row]
    job, request = sequence.job, sequence.job.request
    if isinstance(mask, str):  # with nothing to draw, the sample ends in an error
        sequence.grammar_error = f"its grammar failed: {mask}"
        nothing = np.zeros(-(-rows.vocab_size // 8), np.uint8)
        return Bias(row, nothing, np.empty(0, np.int32), np.empty(0, np.float32))
    output_ids = rows.tokens(row)[job.prompt_len :]
    is_too_short = len(output_ids) + rows.num_pending[row] <= request.min_tokens
    if not job.depends_on_last_token:
        review_at = job.prompt_len + request.min_tokens if is_too_short else NEVER
        rows.review_at[row] = min(review_at, NEVER)
    sequence.bias = sequence.bias or RowBias(job.rules)
    return sequence.bias.next(row, output_ids, mask, may_stop=not is_too_short)
