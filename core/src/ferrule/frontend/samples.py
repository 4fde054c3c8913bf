"""One sample's output, as its tokens arrive."""

import numpy as np

from ferrule.api.outputs import CompletionOutput, Logprob, SampleLogprobs
from ferrule.scheduling.request import TokenLogprobs, Update
from ferrule.text.detokenizer import Detokenizer, TextStream
from ferrule.text.stops import AnswerStopFilter, StopFilter
from ferrule.worker.protocol import ExpertIds

from .inputs import Submission

_NO_TOKEN = (
    "no token could be sampled. Either the logits were not numbers (an overflow in float16, so try "
    "dtype='bfloat16' or 'float32'; or damaged weights), or allowed_token_ids, bad_words, "
    "logit_bias, min_tokens and the grammar together forbid every token"
)


class Sample:
    """Text is made token by token only for a stream or stop strings; otherwise once, at the end."""

    def __init__(self, index: int, submission: Submission, detokenizer: Detokenizer | None) -> None:
        params = submission.params
        self.index = index
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.num_tokens = 0
        self.last_token_ts = 0.0
        self._submission = submission
        self._detokenizer = detokenizer
        self._stream = self._stops = None
        if detokenizer and submission.request.stream:
            self._stream = TextStream(detokenizer)
        if stops := submission.stops:
            keeps_stop, new_start = params.include_stop_str_in_output, submission.new_answer_start
            self._stops = (
                AnswerStopFilter(stops, new_start(), include_stop=keeps_stop)
                if new_start
                else StopFilter(stops, include_stop=keeps_stop)
            )
        self._has_logprobs = submission.request.logprobs is not None
        self._is_plain = not (params.stop or self._has_logprobs or submission.check)
        self._stop_reason: int | str | None = None
        self._cumulative_logprob = 0.0
        self._checked_ids: list[int] = []
        self._expert_ids: list[ExpertIds] = []
        # What has not been taken yet:
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: SampleLogprobs = []

    def add(self, update: Update) -> None:
        """One that stops and has a check stays unfinished, until `settle`."""
        token_ids, reason = update.token_ids, update.finish_reason
        if update.routed_experts is not None:
            self._expert_ids.append(update.routed_experts)
        if self._is_plain and not reason:  # most of a stream
            self._token_ids += token_ids
            self.num_tokens += len(token_ids)
            if self._stream:
                self._pieces += map(self._stream.add, token_ids)
            return
        keeps_stop = self._submission.params.include_stop_str_in_output
        num_unwritten = int(reason == "stop" and not keeps_stop)
        if self._stream:
            for count, token_id in enumerate(token_ids[: len(token_ids) - num_unwritten], 1):
                if self._write(self._stream.add(token_id), self.num_tokens + count):
                    token_ids = token_ids[:count]
                    break
        self._token_ids += token_ids
        self.num_tokens += len(token_ids)
        for token_id, logprobs in zip(token_ids, update.logprobs or (), strict=False):
            self._logprobs.append(logprobs_by_id(token_id, logprobs, self._detokenizer))
            self._cumulative_logprob += logprobs.logprob
        if check := self._submission.check:
            self._checked_ids += token_ids

        if reason and not self.finish_reason:
            if reason == "error":
                self.error = update.error or _NO_TOKEN
                self.finish(reason)
            elif reason != "stop":
                self.finish(reason)
            elif not check:
                self._stop(token_ids[-1])

    def fault(self) -> str | None:
        """Run the check that a stopped sample waits for. Any thread may."""
        assert self._submission.check
        return self._submission.check(self._checked_ids[:-1])

    def settle(self, fault: str | None) -> None:
        """Finish with what the check has found."""
        self._stop(self._checked_ids[-1], fault)

    def add_counting(self, update: Update) -> int:
        """As `add`, and gives the number of new characters."""
        num_pieces = len(self._pieces)
        self.add(update)
        return sum(map(len, self._pieces[num_pieces:]))

    def finish(self, reason: str, num_unwritten: int = 0) -> None:
        """Release the text that was held back. The last `num_unwritten` tokens have none."""
        if self._stream:
            if self._write(self._stream.flush(), self.num_tokens):
                return
            if self._stops:
                self._pieces.append(self._stops.flush())
        elif self._detokenizer:
            written = self._token_ids[: self.num_tokens - num_unwritten]
            self._pieces.append(self._detokenizer.whole(written))
        self.finish_reason = reason

    def output(self, *, take: bool) -> CompletionOutput:
        """With `take`, the next output begins where this one ends."""
        text, token_ids, logprobs = "".join(self._pieces), self._token_ids, self._logprobs
        if take:
            self._pieces, self._token_ids, self._logprobs = [], [], []
        else:
            self._pieces, token_ids, logprobs = [text], token_ids.copy(), logprobs.copy()
        return CompletionOutput(
            self.index,
            text,
            token_ids,
            self._cumulative_logprob if self._has_logprobs else None,
            logprobs if self._has_logprobs else None,
            self.finish_reason,
            self._stop_reason,
            error=self.error,
            routed_experts=self._routed_experts() if self._expert_ids else None,
        )

    def _routed_experts(self) -> ExpertIds | None:
        """The engine may have gone on past a stop string."""
        if not self.finish_reason:
            return None
        request = self._submission.request
        count = len(request.prompt_ids) + self.num_tokens - 1 - request.routed_experts_start
        return np.concatenate(self._expert_ids)[:count]

    def _stop(self, token_id: int, fault: str | None = None) -> None:
        self.error = fault
        if not fault and token_id != self._submission.eos_token_id:
            self._stop_reason = token_id
        num_unwritten = int(not self._submission.params.include_stop_str_in_output)
        self.finish("error" if fault else "stop", num_unwritten)

    def _write(self, piece: str, num_tokens: int) -> bool:
        """Whether the piece, which the first `num_tokens` tokens complete, ends the sample."""
        if not self._stops:
            self._pieces.append(piece)
            return False
        may_stop = num_tokens > self._submission.params.min_tokens
        self._pieces.append(self._stops.add(piece, may_stop=may_stop))
        if self._stops.match is not None:
            self.finish_reason, self._stop_reason = "stop", self._stops.match
        return self._stops.match is not None


def logprobs_by_id(
    token_id: int, logprobs: TokenLogprobs, detokenizer: Detokenizer | None
) -> dict[int, Logprob]:
    """The token itself first, then the likeliest."""
    text_of = detokenizer.tokenizer.token_text if detokenizer else lambda _: None
    by_id = {token_id: Logprob(logprobs.logprob, logprobs.rank, text_of(token_id))}
    top = zip(logprobs.top_ids, logprobs.top_logprobs, strict=True)
    for rank, (top_id, logprob) in enumerate(top, 1):
        by_id[top_id] = Logprob(logprob, rank, text_of(top_id))
    return by_id
