"""All that forbids or favours a token, as one bias on the logits.

That is `logit_bias`, `allowed_token_ids`, `bad_words`, `min_tokens`, a grammar's mask, and the
marker that a thinking budget forces.
"""

from collections.abc import Iterator, Sequence
from copy import copy

from ferrule.worker.protocol import Bias

from .grammar.matchers import Mask, Matchers
from .row_bias import RowBias, allows
from .sequences import NEVER, RunningBatch
from .thinking_budget import ThinkingWatch


def update_logit_masks(batch: RunningBatch, due: list[int], matchers: Matchers) -> list[Bias]:
    """The biases for what these rows sample next, where they have changed, and for their drafts."""
    constrained = [row for row in due if batch.sequences[row].request.grammar]
    masks = matchers.masks([_take_news(batch, row) for row in constrained])
    by_row = dict(zip(constrained, masks, strict=True))
    biases = [
        bias for row in due if (bias := _update(batch, row, by_row.get(row), matchers.vocabulary))
    ]
    if batch.loans:
        biases += _along_drafts(batch, [row for row in due if row in batch.loans], matchers)
    return biases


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
    bias = sequence.bias = sequence.bias or RowBias(state.rules)
    if isinstance(mask, str):  # with nothing to sample, the sample ends in an error
        sequence.grammar_error = f"its grammar failed: {mask}"
    output_ids = batch.tokens(row)[state.prompt_len :]
    is_too_short = len(output_ids) + batch.num_pending[row] <= request.min_tokens
    due_at, forced_id = request.min_tokens if is_too_short else NEVER, None
    if budget := request.thinking_budget:
        sequence.thinking = sequence.thinking or ThinkingWatch(budget, vocabulary)
        forced_id = sequence.thinking.forced_token(output_ids)
        due_at = due_at if sequence.thinking.is_over else min(due_at, budget.max_tokens)
    if not state.masks_each_token:
        batch.mask_due_at[row] = min(state.prompt_len + due_at, NEVER)
    has_changed = bias.advance(output_ids, mask, forced_id, may_stop=not is_too_short)
    return bias.for_row(row) if has_changed else None


def _along_drafts(batch: RunningBatch, rows: list[int], matchers: Matchers) -> Iterator[Bias]:
    constrained = {
        row: (sequence.request_state.arrival, sequence.index, batch.guesses(row))
        for row in rows
        if (sequence := batch.sequences[row]).request.grammar
    }
    masks = dict(zip(constrained, matchers.masks_ahead(list(constrained.values())), strict=True))
    for row in rows:
        yield from _along_draft(batch, row, masks.get(row) or [None] * len(batch.loans[row]))


def _along_draft(
    batch: RunningBatch, row: int, masks: Sequence[Mask | str | None]
) -> Iterator[Bias]:
    """The bias after each guess, as far as the sample could get. Copies do the looking ahead."""
    sequence = batch.sequences[row]
    request, bias, thinking = sequence.request, copy(sequence.bias), copy(sequence.thinking)
    assert bias
    start, stop = sequence.request_state.prompt_len, batch.num_tokens[row]
    for borrowed, guess, mask in zip(batch.loans[row], batch.guesses(row), masks, strict=True):
        if guess in request.stop_token_ids or not allows(bias.allowed, guess):
            return
        output_ids = batch.token_ids[row, start : (stop := stop + 1)]
        forced_id = thinking.forced_token(output_ids) if thinking else None
        bias.advance(output_ids, mask, forced_id, may_stop=len(output_ids) >= request.min_tokens)
        yield bias.for_row(borrowed)
