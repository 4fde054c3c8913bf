"""A request's samples while they wait, and the array rows that they live in while they run."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import Admission, Lags, WorkerInfo

from .cache.block_manager import BlockHashes
from .request import Request, TokenLogprobs
from .row_bias import RowBias
from .thinking_budget import ThinkingWatch
from .token_rules import TokenRules, indices

NEVER = np.iinfo(np.int32).max
NO_SLOT = NO_ROW = -1
_NO_TOKENS = np.empty(0, np.int32)


@dataclass(eq=False, slots=True)
class RequestState:
    """A request from submission to the end of its last sample."""

    request: Request
    rules: TokenRules
    arrival: int
    seed: int
    max_len: int
    """Prompt and output together."""
    sequences: dict[int, "Sequence"] = field(default_factory=dict)
    """The unfinished samples, by index. Each is made when the one before it first runs."""
    num_made: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    num_cached_tokens: int = 0
    scheduled_at: float = 0.0
    has_begun_compiling: bool = False
    _distinct_prompt_ids: Ints | None = None

    @property
    def masks_each_token(self) -> bool:
        words = self.rules.bad_words
        return bool(self.request.grammar or (words and words.has_leads))

    @property
    def depends_on_last_token(self) -> bool:
        """Whether a token can change the bias, so that the host must see it first."""
        return self.masks_each_token or bool(self.request.thinking_budget)

    @property
    def prompt_len(self) -> int:
        return len(self.request.prompt_ids)

    @property
    def distinct_prompt_ids(self) -> Ints:
        if self._distinct_prompt_ids is None:
            self._distinct_prompt_ids = np.unique(self.request.prompt_ids)
        return self._distinct_prompt_ids


@dataclass(eq=False, slots=True)
class Sequence:
    request_state: RequestState
    index: int
    token_ids: Ints
    """As of its last preemption. While it runs, its row has the rest."""
    hashes: BlockHashes
    is_long: bool
    """Whether it is past the rope switch."""
    row: int | None = None
    num_published_blocks: int = 0
    num_reported: int = 0
    """Output tokens that updates have carried."""
    num_matched: int = 0
    """Output tokens that its grammar has been given."""
    grammar_error: str | None = None
    bias: RowBias | None = None
    thinking: ThinkingWatch | None = None
    may_draft: bool = True
    """Until a draft gives logits that are no numbers."""
    steps_saved: float = 0.0
    """By default drafts, less their cost."""
    draft_due_at: int = 0
    """The number of tokens at which to look for a default draft again."""

    @property
    def request(self) -> Request:
        return self.request_state.request

    @property
    def sort_key(self) -> tuple[int, int, int]:
        """The lowest is admitted first and preempted last."""
        return self.request.priority, self.request_state.arrival, self.index

    @property
    def seed(self) -> int:
        return (self.request_state.seed + self.index) % 2**64

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits are still owed to `prompt_logprobs`."""
        if self.index or self.request.prompt_logprobs is None:
            return range(0)
        return range(len(self.request_state.prompt_logprobs), self.request_state.prompt_len - 1)

    def prefix_hashes(self, num_blocks: int) -> list[bytes]:
        return self.hashes.between(self.token_ids, 0, num_blocks)


class RunningBatch:
    """The running sequences, as arrays: a step of decodes does no Python work for each one.

    The scheduler runs ahead of the device. `num_computed` and `num_pending` count what was
    scheduled, and `num_tokens` what has come back.

    Attributes:
        loans: For a row with a draft, a free row of the sampler for each guess. The token after a
            guess is sampled there, with the bias and the history that it would have in turn.
        max_lags: The length of a draft in flight that the row has gone on from. Until it is back,
            all its tokens count as computed and pending.
        drafter_rows: The row that holds the drafter's state after each sequence's last token, or
            `NO_ROW` if the sequence did not sample in the latest step.
    """

    def __init__(self, info: WorkerInfo) -> None:
        size, self._info = info.max_num_seqs, info
        self.vocab_size = info.vocab_size
        self.sequences: dict[int, Sequence] = {}
        self._free = list(reversed(range(size)))
        self._only_lent = list(range(size, info.limits.max_num_seqs))
        self.loans: dict[int, list[int]] = {}
        self.token_ids = np.zeros((size, info.max_model_len), np.int32)
        self.num_tokens = np.zeros(size, np.int32)
        self.num_pending = np.zeros(size, np.int32)
        self.num_computed = np.zeros(size, np.int32)
        self.max_len = np.zeros(size, np.int32)  # to its end or to the rope switch; 0 if free
        self.rotary_offsets = np.zeros(size, np.int32)
        self.adapter_slots = np.full(size, NO_SLOT, np.int32)
        self.images_end = np.zeros(size, np.int32)  # no later token is an image's
        self.generations = np.zeros(size, np.int64)  # tells a result from an earlier tenant's
        self.num_logprobs = np.zeros(size, np.int32)
        self.max_lags = np.zeros(size, np.int32)
        self.needs_host = np.zeros(size, bool)
        self.may_draft = np.zeros(size, bool)
        self.drafter_rows = np.full(size, NO_ROW, np.int32)
        self.max_pending = np.zeros(size, np.int32)  # 0 if the host must see each token first
        self.report_at = np.zeros(size, np.int32)  # the length at which an update is due
        self.mask_due_at = np.zeros(size, np.int32)  # the position at which the bias may change
        self.num_stoppers = np.zeros(info.vocab_size, np.int32)  # stop lists that have each token
        self._num_rows: dict[int, int] = {}  # by the identity of their stop list

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    @property
    def num_lendable(self) -> int:
        return len(self._free) + len(self._only_lent)

    def add(self, sequence: Sequence, num_computed: int) -> int:
        row = sequence.row = self._free.pop()
        request, num_tokens = sequence.request, len(sequence.token_ids)
        self.sequences[row] = sequence
        self.token_ids[row, :num_tokens] = sequence.token_ids
        self.num_tokens[row], self.num_pending[row] = num_tokens, 0
        self.num_computed[row], self.max_len[row] = num_computed, sequence.request_state.max_len
        self.num_logprobs[row] = -1 if request.logprobs is None else request.logprobs
        self.images_end[row] = sequence.request_state.prompt_len if request.images else 0
        if self._info.has_mrope:
            self.rotary_offsets[row] = -sum(image.rotary_saving for image in request.images)
        if switch := self._info.rope_switch:
            self.rotary_offsets[row] = switch * sequence.is_long
            self.max_len[row] = min(
                sequence.request_state.max_len, NEVER if sequence.is_long else switch + 1
            )
        must_wait = sequence.request_state.depends_on_last_token and not self._info.defers_sampling
        self.max_pending[row] = 0 if must_wait or self._info.num_stages > 1 else NEVER
        self.report_at[row], self.may_draft[row] = 0, sequence.may_draft
        self.needs_host[row] = request.needs_host
        self.mask_due_at[row] = 0 if request.is_biased else NEVER
        self._count_stops(request.stop_token_ids, 1)
        return row

    def remove(self, row: int) -> None:
        sequence = self.sequences.pop(row)
        sequence.row = sequence.bias = None
        self.max_len[row] = self.max_lags[row] = self.needs_host[row] = 0
        self.generations[row] += 1
        self._count_stops(sequence.request.stop_token_ids, -1)
        self.end_loan(row)
        self._free.append(row)

    def lend(self, row: int, num_guesses: int) -> None:
        self.loans[row] = [(self._only_lent or self._free).pop() for _ in range(num_guesses)]

    def end_loan(self, row: int) -> None:
        for borrowed in reversed(self.loans.pop(row, ())):
            (self._free if borrowed < len(self.max_len) else self._only_lent).append(borrowed)

    def assume_draft(self, row: int) -> None:
        """Go on as if the row's whole draft were accepted. The device will know better."""
        length = self.max_lags[row] = len(self.loans[row])
        self.num_computed[row] += length + 1
        self.num_pending[row] += length
        self.end_loan(row)

    def settle_draft(self, row: int, num_kept: int) -> None:
        """So many tokens have come of the row's oldest draft."""
        if length := self.max_lags[row]:
            self.num_computed[row] -= length + 1
            self.max_lags[row] = 0
        else:
            if self.drafter_rows[row] != NO_ROW:
                self.drafter_rows[row] = [row, *self.loans[row]][num_kept - 1]
            self.end_loan(row)
        self.num_pending[row] -= length + 1
        self.num_computed[row] += num_kept
        self.num_tokens[row] += num_kept

    def lags(self, rows: NDArray[np.intp]) -> Lags | None:
        most = self.max_lags[rows]
        return Lags(rows.astype(np.int32), most) if most.any() else None

    def guesses(self, row: int) -> list[int]:
        """Those of its draft, which follow its tokens."""
        return self.token_ids[row, self.num_tokens[row] :][: len(self.loans.get(row, ()))].tolist()

    def admission(self, row: int, sampler_row: int, num_guesses: int = 0) -> Admission:
        """What has `sampler_row` go on from a row's tokens and its first guesses, with no bias."""
        sequence = self.sequences[row]
        state, settings = sequence.request_state, sequence.request.settings
        prompt_ids = output_ids = _NO_TOKENS
        if settings.has_penalties:
            prompt_ids, stop = state.distinct_prompt_ids, self.num_tokens[row] + num_guesses
            output_ids = self.token_ids[row, state.prompt_len : stop].copy()
        return Admission(sampler_row, settings, sequence.seed, prompt_ids, output_ids)

    def readmission(self, row: int) -> Admission:
        """For a row whose history lacks the tokens that its borrowed rows have sampled."""
        if bias := self.sequences[row].bias:
            bias.resend()
            self.mask_due_at[row] = 0
        return self.admission(row, row)

    def tokens(self, row: int) -> Ints:
        return self.token_ids[row, : self.num_tokens[row]]

    def num_uncomputed(self) -> Ints:
        """For each row, the tokens that a step could take from it now."""
        num_known = self.num_tokens + self.num_pending
        is_ready = (num_known < self.max_len) & (self.num_pending <= self.max_pending)
        return (num_known - self.num_computed) * is_ready

    def _count_stops(self, token_ids: frozenset[int], change: int) -> None:
        """A list is walked only for the first row that has it, and the last."""
        before = self._num_rows.pop(id(token_ids), 0)
        if after := before + change:
            self._num_rows[id(token_ids)] = after
        if token_ids and not (before and after):
            self.num_stoppers[indices(token_ids)] += change
