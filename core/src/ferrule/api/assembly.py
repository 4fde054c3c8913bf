"""From the engine's updates to `RequestOutput`s.

Nothing here calls the engine, which may be in another process: updates that arrive for what has
already ended are dropped. An update costs the same however many samples its request has.
"""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ferrule.engine.request import Update
from ferrule.text.detokenizer import Detokenizer
from ferrule.text.tokenizer import Tokenizer

from .inputs import Submission
from .metrics import RequestMetrics
from .outputs import PromptLogprobs, RequestOutput, RequestStateStats
from .samples import Sample, logprobs_by_id
from .sampling_params import RequestOutputKind

logger = logging.getLogger(__name__)


class Assembled(NamedTuple):
    outputs: list[RequestOutput]
    stopped: list[tuple[str, int]]
    """(request id, index) of each sample that met a stop string. The engine must abort these."""


class OutputAssembler:
    def __init__(self, tokenizer: Tokenizer | None, metrics: RequestMetrics | None = None) -> None:
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._requests: dict[str, _OpenRequest] = {}
        self.num_finished_samples = 0
        self.num_tokens = 0
        """Both count up from the start, for progress bars."""

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def add(self, submission: Submission, arrival_time: float | None = None) -> None:
        request = _OpenRequest(submission, self._tokenizer, arrival_time or time.time())
        self._requests[submission.request.request_id] = request

    def process(self, updates: Iterable[Update]) -> Assembled:
        """At most one output for each request."""
        now = time.monotonic()
        stopped: list[tuple[str, int]] = []
        news: dict[_OpenRequest, dict[int, Sample]] = {}
        for update in updates:
            request = self._requests.get(update.request_id)
            if request is None or (sample := request.sample(update.index)).finish_reason:
                continue
            self.num_tokens += request.add(sample, update, now)
            news.setdefault(request, {})[sample.index] = sample
            if sample.finish_reason:
                self._count_finished(request, sample)
                if not update.finish_reason:
                    stopped.append((update.request_id, update.index))
        outputs = [
            self._output(request, samples)
            for request, samples in news.items()
            if not request.num_unfinished or request.kind is not RequestOutputKind.FINAL_ONLY
        ]
        return Assembled(outputs, stopped)

    def abort(self, request_id: str) -> RequestOutput | None:
        """The request's last output, or None if it is not open."""
        request = self._requests.get(request_id)
        if request is None:
            return None
        samples = map(request.sample, range(request.submission.request.n))
        aborted = {sample.index: sample for sample in samples if not sample.finish_reason}
        for sample in aborted.values():
            sample.finish("abort")
            self._count_finished(request, sample)
        return self._output(request, aborted)

    def clear(self) -> None:
        self._requests.clear()

    def _count_finished(self, request: "_OpenRequest", sample: Sample) -> None:
        assert sample.finish_reason
        request.num_unfinished -= 1
        self.num_finished_samples += 1
        if self._metrics:
            self._metrics.count_sample(sample.finish_reason, sample.num_tokens)
        if sample.finish_reason == "error" and not request.has_failed:
            request.has_failed = True
            logger.error(
                "Request %r, sample %d, ends with finish_reason 'error' after %d tokens: no token "
                "could be drawn. Either the logits were not numbers (an overflow in float16, so "
                "try dtype='bfloat16' or 'float32'; or damaged weights), or allowed_token_ids, "
                "bad_words, logit_bias and min_tokens together forbid every token",
                request.submission.request.request_id,
                sample.index,
                sample.num_tokens,
            )

    def _output(self, request: "_OpenRequest", news: dict[int, Sample]) -> RequestOutput:
        output = request.output(news)
        if self._metrics:
            output.metrics = replace(request.stats)
        if output.finished:
            del self._requests[output.request_id]
            if self._metrics:
                self._metrics.count_request(request.stats, len(output.prompt_token_ids))
        return output


class _OpenRequest:
    def __init__(
        self, submission: Submission, tokenizer: Tokenizer | None, arrival_time: float
    ) -> None:
        params = submission.params
        self.submission = submission
        self.kind = params.output_kind
        self.num_unfinished = params.n
        self.has_failed = False
        self.stats = RequestStateStats(arrival_time=arrival_time, queued_ts=time.monotonic())
        self._samples: dict[int, Sample] = {}
        self._prompt_ids: list[int] = submission.request.prompt_ids.tolist()
        self._prompt_logprobs: PromptLogprobs | None = None
        self._num_cached_tokens = 0
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(
                tokenizer,
                self._prompt_ids,
                skip_special_tokens=params.skip_special_tokens,
                spaces_between_special_tokens=params.spaces_between_special_tokens,
            )

    def sample(self, index: int) -> Sample:
        if index not in self._samples:
            self._samples[index] = Sample(index, self.submission, self._detokenizer)
        return self._samples[index]

    def add(self, sample: Sample, update: Update, now: float) -> int:
        """The number of tokens that the sample gained."""
        stats, num_before = self.stats, sample.num_tokens
        sample.add(update)
        if update.prompt_logprobs is not None:
            scored = zip(self._prompt_ids[1:], update.prompt_logprobs, strict=True)
            self._prompt_logprobs = [None]
            self._prompt_logprobs += (logprobs_by_id(*each, self._detokenizer) for each in scored)
        if not stats.first_token_ts:
            self._num_cached_tokens = update.num_cached_tokens
            stats.scheduled_ts, stats.first_token_ts = update.scheduled_at, now
            stats.first_token_latency = time.time() - stats.arrival_time
        stats.last_token_ts = now
        stats.num_generation_tokens += sample.num_tokens - num_before
        return sample.num_tokens - num_before

    def output(self, news: dict[int, Sample]) -> RequestOutput:
        is_delta, is_finished = self.kind is RequestOutputKind.DELTA, not self.num_unfinished
        samples = self._samples if is_finished and not is_delta else news
        prompt_logprobs = self._prompt_logprobs
        if is_delta:
            self._prompt_logprobs = None
        return RequestOutput(
            self.submission.request.request_id,
            self.submission.prompt_text,
            self._prompt_ids,
            prompt_logprobs,
            [samples[index].output(take=is_delta or is_finished) for index in sorted(samples)],
            is_finished,
            num_cached_tokens=self._num_cached_tokens,
        )
