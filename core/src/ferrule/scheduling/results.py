"""Taking a step's results in: confirming tokens, and ending the samples that are done."""

import numpy as np

from ferrule.worker.protocol import StepResult

from .builder import PendingStep
from .request import FinishReason, Stats, TokenLogprobs, Update
from .scheduler import Scheduler
from .sequences import RunningBatch


def confirm(
    scheduler: Scheduler, stats: Stats, pending: PendingStep, result: StepResult
) -> list[Update]:
    if result.routed_experts and (cache := scheduler.blocks.routed_experts):
        cache.write(result.routed_experts)
    if pending.draft_lens:
        updates = _confirm_drafts(scheduler, stats, pending, result)
    else:
        updates = _confirm_scores(scheduler, pending, result)
    batch, num_sampled = scheduler.batch, pending.num_sampled
    rows = pending.rows[:num_sampled]
    indices = np.flatnonzero(batch.generations[rows] == pending.generations[:num_sampled])
    rows, token_ids = rows[indices], result.token_ids[indices]

    is_sampled = token_ids >= 0
    batch.token_ids[rows, batch.num_tokens[rows]] = token_ids
    batch.num_tokens[rows] += is_sampled
    batch.num_pending[rows] -= 1
    stats.num_generated_tokens += int(np.count_nonzero(is_sampled))

    is_due = batch.num_tokens[rows] >= batch.report_at[rows]
    notable = np.flatnonzero(is_due | ~is_sampled | (batch.num_stoppers[token_ids] > 0))
    for row, index, token_id, due in zip(
        rows[notable].tolist(),
        indices[notable].tolist(),
        token_ids[notable].tolist(),
        is_due[notable].tolist(),
        strict=True,
    ):
        reason = _finish_reason(batch, row, token_id)
        if reason or due:
            k = batch.sequences[row].request.logprobs
            logprobs = [] if k is None or token_id < 0 else [_logprobs(result, index, k)]
            updates.append(_report(scheduler, row, logprobs, reason))
    if scheduler.speculator:
        scheduler.speculator.note_result()
    return updates


def _confirm_drafts(
    scheduler: Scheduler, stats: Stats, pending: PendingStep, result: StepResult
) -> list[Update]:
    batch, speculator, stop = scheduler.batch, scheduler.speculator, pending.num_sampled
    assert speculator
    kept: dict[int, range] = {}  # by row: where its new tokens are in the result
    for length in pending.draft_lens:
        start, stop = stop, stop + length + 1
        row, sampled = int(pending.rows[start]), result.token_ids[start:stop].tolist()
        if batch.generations[row] != pending.generations[start]:
            continue
        if min(sampled) < 0:
            scheduler.undo_draft(row)
            continue
        stop_token_ids = batch.sequences[row].request.stop_token_ids
        ahead = batch.token_ids[row, batch.num_tokens[row] :]
        num_accepted = _num_accepted(ahead[:length].tolist(), sampled, stop_token_ids)
        ahead[num_accepted] = sampled[num_accepted]
        kept[row] = range(start, start + num_accepted + 1)
        speculator.note_draft(row, length, num_accepted)
        stats.count_draft(length, num_accepted)
    scheduler.settle_drafts({row: len(indices) for row, indices in kept.items()}, pending.bucket)

    updates = []
    for row, indices in kept.items():
        reason = _finish_reason(batch, row, int(batch.tokens(row)[-1]))
        if reason or batch.num_tokens[row] >= batch.report_at[row]:
            k = batch.sequences[row].request.logprobs
            logprobs = [] if k is None else [_logprobs(result, index, k) for index in indices]
            updates.append(_report(scheduler, row, logprobs, reason))
    return updates


def _num_accepted(guesses: list[int], sampled: list[int], stop_token_ids: frozenset[int]) -> int:
    """The guesses that were sampled, and that the sample goes on after."""
    for count, (guess, token_id) in enumerate(zip(guesses, sampled, strict=False)):
        if guess != token_id or token_id in stop_token_ids:
            return count
    return len(guesses)


def _finish_reason(batch: RunningBatch, row: int, token_id: int) -> FinishReason | None:
    state = batch.sequences[row].request_state
    if token_id < 0:
        return "error"
    if token_id in state.request.stop_token_ids:
        return "stop"
    return "length" if batch.num_tokens[row] == state.max_len else None


def _confirm_scores(scheduler: Scheduler, pending: PendingStep, result: StepResult) -> list[Update]:
    batch, failures = scheduler.batch, []
    for index in range(pending.num_sampled, len(pending.rows)):
        row = int(pending.rows[index])
        if batch.generations[row] != pending.generations[index]:
            continue
        state = batch.sequences[row].request_state
        if result.token_ids[index] < 0:
            failures.append(_report(scheduler, row, [], "error"))
        else:
            state.prompt_logprobs.append(
                _logprobs(result, index, state.request.prompt_logprobs or 0)
            )
    return failures


def _report(
    scheduler: Scheduler, row: int, logprobs: list[TokenLogprobs], reason: FinishReason | None
) -> Update:
    batch = scheduler.batch
    sequence = batch.sequences[row]
    state, request = sequence.request_state, sequence.request
    token_ids = batch.tokens(row)[state.prompt_len + sequence.num_reported :].tolist()
    is_first = not sequence.index and not sequence.num_reported
    has_scores = is_first and request.prompt_logprobs is not None and not sequence.unscored
    expert_ids = None
    if (cache := scheduler.blocks.routed_experts) and token_ids:
        stop = int(batch.num_tokens[row]) - 1
        start = stop - len(token_ids) if sequence.num_reported else request.routed_experts_start
        expert_ids = cache.read(scheduler.blocks.tables[:, row], start, stop)
    sequence.num_reported += len(token_ids)
    if reason:
        scheduler.finish(sequence, has_failed=reason == "error")
    elif not request.stream and request.logprobs is None:
        batch.report_at[row] = state.max_len
    return Update(
        request.request_id,
        sequence.index,
        token_ids,
        None if request.logprobs is None else logprobs,
        reason,
        state.prompt_logprobs if has_scores else None,
        state.num_cached_tokens,
        state.scheduled_at,
        sequence.grammar_error,
        routed_experts=expert_ids,
    )


def _logprobs(result: StepResult, index: int, k: int) -> TokenLogprobs:
    arrays = result.logprobs
    assert arrays
    return TokenLogprobs(
        float(arrays.logprobs[index]),
        int(arrays.ranks[index]),
        arrays.top_ids[index, :k].tolist(),
        arrays.top_logprobs[index, :k].tolist(),
    )
