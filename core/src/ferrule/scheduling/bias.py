"""All that forbids or favours a token, as one bias on the logits.

That is `logit_bias`, `allowed_token_ids`, `bad_words`, `min_tokens`, a grammar's mask, and the
marker that a thinking budget forces.
"""

import numpy as np

from ferrule.worker.protocol import Bias

from .grammar.matchers import Mask, Matchers
from .row_bias import RowBias
from .sequences import NEVER, RunningBatch
from .thinking_budget import ThinkingWatch


def update_logit_masks(batch: RunningBatch, due: list[int], matchers: Matchers) -> list[Bias]:
    """The biases for the tokens that these rows sample next, where they have changed."""
    constrained = [row for row in due if batch.sequences[row].request.grammar]
    masks = matchers.masks([_take_news(batch, row) for row in constrained])
    by_row = dict(zip(constrained, masks, strict=True))
    return [
        bias for row in due if (bias := _update(batch, row, by_row.get(row), matchers.vocabulary))
    ]


def _take_news(batch: RunningBatch, row: int) -> tuple[int, int, list[int]]:
    sequence = batch.sequences[row]
    token_ids = batch.tokens(row)[
        sequence.request_state.prompt_len + sequence.num_matched :
    ].tolist()
    sequence.num_matched += len(token_ids)
    return sequence.request_state.arrival, sequence.index, token_ids


def _update(
    batch: RunningBatch, row: int, mask: Mask | str | None, vocabulary: list[bytes]
) -> Bias | None:
    sequence = batch.sequences[row]
    state, request = sequence.request_state, sequence.request
    if isinstance(mask, str):  # with nothing to sample, the sample ends in an error
        sequence.grammar_error = f"its grammar failed: {mask}"
        nothing = np.zeros(-(-batch.vocab_size // 8), np.uint8)
        return Bias(row, nothing, np.empty(0, np.int32), np.empty(0, np.float32))
    output_ids = batch.tokens(row)[state.prompt_len :]
    is_too_short = len(output_ids) + batch.num_pending[row] <= request.min_tokens
    due_at, forced_id = request.min_tokens if is_too_short else NEVER, None
    if budget := request.thinking_budget:
        sequence.thinking = sequence.thinking or ThinkingWatch(budget, vocabulary)
        forced_id = sequence.thinking.forced_token(output_ids)
        due_at = due_at if sequence.thinking.is_over else min(due_at, budget.max_tokens)
    if not state.masks_each_token:
        batch.mask_due_at[row] = min(state.prompt_len + due_at, NEVER)
    sequence.bias = sequence.bias or RowBias(state.rules)
    return sequence.bias.next(row, output_ids, mask, forced_id, may_stop=not is_too_short)
