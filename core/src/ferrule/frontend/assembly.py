"""From the engine's updates to `RequestOutput`s.

Nothing here calls the engine, which may be in another process: updates that arrive for what has
already ended are dropped. An update costs the same however many samples its request has.
"""

import logging
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ferrule.api.metrics import RequestMetrics
from ferrule.api.outputs import CompletionOutput, PromptLogprobs, RequestOutput, RequestStateStats
from ferrule.api.sampling_params import RequestOutputKind
from ferrule.scheduling.request import TokenLogprobs, Update
from ferrule.text.detokenizer import Detokenizer
from ferrule.text.tokenizer import Tokenizer

from .inputs import Submission
from .samples import Sample, logprobs_by_id

logger = logging.getLogger(__name__)

_CONTEXT_TOKENS = 256  # a detokenizer looks no further back into the prompt


class Assembled(NamedTuple):
    outputs: list[RequestOutput]
    stopped: list[tuple[str, int]]
    """(request id, index) of each sample that met a stop string. The engine must abort these."""


class Ingested(NamedTuple):
    due: dict["OpenRequest", None]
    """The requests that have an output, for whenever it is wanted."""
    stopped: list[tuple[str, int]]
    unchecked: list[tuple["OpenRequest", Sample]]
    """The samples that wait for `settle`."""


class OutputAssembler:
    def __init__(self, tokenizer: Tokenizer | None, metrics: RequestMetrics | None = None) -> None:
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._requests: dict[str, OpenRequest] = {}
        self.num_finished_samples = 0
        self.num_tokens = 0
        """Both count up from the start, for progress bars."""
        self._weight_version = 0

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def add(
        self, submission: Submission, arrival_time: float | None = None, key: str | None = None
    ) -> "OpenRequest":
        """`key` is the engine's id for the request, if that is not the caller's."""
        key = key or submission.request.request_id
        request = self._requests[key] = OpenRequest(
            key, submission, self._tokenizer, self._metrics, arrival_time or time.time()
        )
        request.first_weight_version = request.weight_version = self._weight_version
        return request

    def set_weight_version(self, version: int) -> None:
        """For all updates that come after this."""
        self._weight_version = version
        for request in self._requests.values():
            request.weight_version = version
            if not request.stats.first_token_ts:
                request.first_weight_version = version

    def process(self, updates: Iterable[Update]) -> Assembled:
        """At most one output for each request."""
        due, stopped, unchecked = self.ingest(updates, time.monotonic())
        for request, sample in unchecked:
            if self.settle(request, sample, sample.fault()):
                due[request] = None
        return Assembled([request.take() for request in due], stopped)

    def ingest(self, updates: Iterable[Update], now: float) -> Ingested:
        """As `process`, but it makes no output and runs no check."""
        due, stopped, unchecked = ingested = Ingested({}, [], [])
        for update in updates:
            request = self._requests.get(update.request_id)
            if request is None or (sample := request.sample(update.index)).finish_reason:
                continue
            self.num_tokens += request.add(sample, update, now)
            if sample.finish_reason:
                self._count_finished(request, sample)
                if not update.finish_reason:
                    stopped.append((update.request_id, update.index))
            elif update.finish_reason:
                unchecked.append((request, sample))
            if request.is_streamed or not request.num_unfinished:
                due[request] = None
        return ingested

    def settle(self, request: "OpenRequest", sample: Sample, fault: str | None) -> bool:
        """Finish a sample that has been checked, and say whether its request has an output."""
        if request.key not in self._requests:  # it was aborted meanwhile
            return False
        sample.settle(fault)
        request.news[sample.index] = sample
        self._count_finished(request, sample)
        return request.is_streamed or not request.num_unfinished

    def abort(self, key: str) -> None:
        """If the request is open, its next output is its last."""
        if request := self._requests.get(key):
            for sample in map(request.sample, range(request.submission.request.n)):
                if not sample.finish_reason:
                    sample.finish("abort")
                    request.news[sample.index] = sample
                    self._count_finished(request, sample)

    def clear(self) -> None:
        self._requests.clear()

    def _count_finished(self, request: "OpenRequest", sample: Sample) -> None:
        assert sample.finish_reason
        request.num_unfinished -= 1
        self.num_finished_samples += 1
        if self._metrics:
            self._metrics.count_sample(sample.finish_reason, sample.num_tokens)
        if not request.num_unfinished:
            del self._requests[request.key]
            if self._metrics:
                asked = request.submission.request
                longest = max(request.sample(index).num_tokens for index in range(asked.n))
                self._metrics.count_request(request.stats, asked, longest)
        if sample.finish_reason == "error" and not request.has_failed:
            request.has_failed = True
            logger.error(
                "Request %r, sample %d, ends with finish_reason 'error' after %d tokens: %s",
                request.submission.request.request_id,
                sample.index,
                sample.num_tokens,
                sample.error,
            )


class OpenRequest:
    """A request from its submission until its last output is taken."""

    def __init__(
        self,
        key: str,
        submission: Submission,
        tokenizer: Tokenizer | None,
        metrics: RequestMetrics | None,
        arrival_time: float,
    ) -> None:
        params = submission.params
        self.key, self.submission = key, submission
        self.is_streamed = params.output_kind is not RequestOutputKind.FINAL_ONLY
        self.num_unfinished = params.n
        self.num_cached_tokens = 0
        self.first_weight_version = self.weight_version = 0
        self.has_failed = False
        self.stats = RequestStateStats(arrival_time=arrival_time, queued_ts=time.monotonic())
        self.news: dict[int, Sample] = {}
        self.count_backlog: Callable[[int, int], None] | None = None
        self._is_delta = params.output_kind is RequestOutputKind.DELTA
        self._metrics = metrics
        self._samples: dict[int, Sample] = {}
        self._prompt_ids: list[int] = []  # made on first use, as a list is large
        self._scores: list[TokenLogprobs] | None = None
        self._prompt_logprobs: PromptLogprobs | None = None
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(
                tokenizer,
                submission.request.prompt_ids[-_CONTEXT_TOKENS:].tolist(),
                skip_special_tokens=params.skip_special_tokens,
                spaces_between_special_tokens=params.spaces_between_special_tokens,
                kept_ids=submission.marker_ids,
            )

    def sample(self, index: int) -> Sample:
        if index not in self._samples:
            self._samples[index] = Sample(index, self.submission, self._detokenizer)
        return self._samples[index]

    def add(self, sample: Sample, update: Update, now: float) -> int:
        """The number of tokens that the sample gained."""
        stats, num_before = self.stats, sample.num_tokens
        if self.count_backlog and sample.index in self.news:
            self.count_backlog(len(update.token_ids), sample.add_counting(update))
        else:
            sample.add(update)
        num_new = sample.num_tokens - num_before
        self.news[sample.index] = sample
        if update.prompt_logprobs is not None:
            self._scores = update.prompt_logprobs
        if update.weight_version is not None:
            self.weight_version = update.weight_version
        if not stats.first_token_ts:
            self.first_weight_version = self.weight_version
            self.num_cached_tokens = update.num_cached_tokens
            stats.scheduled_ts, stats.first_token_ts = update.scheduled_at, now
            stats.first_token_latency = time.time() - stats.arrival_time
        if self._metrics and num_before and num_new:
            self._metrics.token_gaps.add((now - sample.last_token_ts) / num_new, num_new)
        stats.last_token_ts = sample.last_token_ts = now
        stats.num_generation_tokens += num_new
        return num_new

    def take(self) -> RequestOutput:
        """An output for all that has come since the last one."""
        has_logprobs = self._scores is not None or not self._is_delta
        return RequestOutput(
            self.submission.request.request_id,
            self.submission.prompt_text,
            self.prompt_ids(),
            self.prompt_logprobs() if has_logprobs else None,
            self.take_samples(),
            not self.num_unfinished,
            self.stats if self._metrics else None,
            lora_request=self.submission.lora_request,
            num_cached_tokens=self.num_cached_tokens,
            weight_version=self.weight_version,
            first_weight_version=self.first_weight_version,
        )

    def take_samples(self) -> list[CompletionOutput]:
        """The `outputs` of `take`, without the work for the prompt."""
        is_delta, is_finished = self._is_delta, not self.num_unfinished
        samples = self._samples if is_finished and not is_delta else self.news
        self.news = {}
        if len(samples) == 1:
            (sample,) = samples.values()
            return [sample.output(take=is_delta or is_finished)]
        return [samples[index].output(take=is_delta or is_finished) for index in sorted(samples)]

    def prompt_ids(self) -> list[int]:
        self._prompt_ids = self._prompt_ids or self.submission.request.prompt_ids.tolist()
        return self._prompt_ids

    def prompt_logprobs(self) -> PromptLogprobs | None:
        if self._scores is not None:
            scored = zip(self.prompt_ids()[1:], self._scores, strict=True)
            self._prompt_logprobs, self._scores = [None], None
            self._prompt_logprobs += (logprobs_by_id(*each, self._detokenizer) for each in scored)
        return self._prompt_logprobs
