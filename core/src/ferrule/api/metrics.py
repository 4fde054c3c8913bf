"""A snapshot of the engine's figures, under the names of vLLM's Prometheus metrics."""

import collections
import itertools
from bisect import bisect_left
from dataclasses import dataclass

from ferrule.scheduling.request import Request, Stats

from .outputs import RequestStateStats


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """For each upper bound, the number of values up to it. The last bound is "+Inf"."""


_SECONDS = tuple(
    float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 1.5, 2, 2.5, 4, 5, 7.5)
)
_TOKENS = tuple(float(step * 10**power) for power in range(6) for step in (1, 2, 5))


class _Tally:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def histogram(self, name: str, labels: dict[str, str]) -> Histogram:
        bounds = [*map(str, self._bounds), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return Histogram(name, labels, buckets["+Inf"], self._sum, buckets)


class RequestMetrics:
    """What finished requests and samples add up to."""

    def __init__(self) -> None:
        self._reasons = collections.Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self._prompt_tokens, self._generation_tokens = _Tally(_TOKENS), _Tally(_TOKENS)
        self._longest_samples = _Tally(_TOKENS)
        self._seconds = {name: _Tally(_SECONDS) for name in _durations(RequestStateStats())}
        self._seconds_per_token = _Tally(_SECONDS)
        self.token_gaps = _Tally(_SECONDS)

    def count_sample(self, finish_reason: str, num_tokens: int) -> None:
        self._reasons[finish_reason] += 1
        self._generation_tokens.add(num_tokens)

    def count_request(
        self, stats: RequestStateStats, request: Request, longest_sample: int
    ) -> None:
        self._prompt_tokens.add(len(request.prompt_ids))
        self._longest_samples.add(longest_sample)
        if (num_gaps := stats.num_generation_tokens / request.n - 1) > 0:
            self._seconds_per_token.add((stats.last_token_ts - stats.first_token_ts) / num_gaps)
        if stats.first_token_ts:
            for name, seconds in _durations(stats).items():
                self._seconds[name].add(seconds)

    def count_pooling_call(self, finish_reason: str, seconds: float) -> None:
        self._reasons[finish_reason] += 1
        if finish_reason == "stop":
            self._seconds["vllm:e2e_request_latency_seconds"].add(seconds)

    def snapshot(self, labels: dict[str, str]) -> list[Metric]:
        tallies = self._seconds | {
            "vllm:inter_token_latency_seconds": self.token_gaps,
            "vllm:request_time_per_output_token_seconds": self._seconds_per_token,
            "vllm:request_prompt_tokens": self._prompt_tokens,
            "vllm:request_generation_tokens": self._generation_tokens,
            "vllm:request_max_num_generation_tokens": self._longest_samples,
        }
        return [
            *(tally.histogram(name, labels) for name, tally in tallies.items()),
            *(
                Counter("vllm:request_success", labels | {"finished_reason": reason}, count)
                for reason, count in self._reasons.items()
            ),
        ]


def engine_metrics(stats: Stats, num_blocks: int, labels: dict[str, str]) -> list[Metric]:
    return [
        Gauge("vllm:num_requests_running", labels, stats.num_running),
        Gauge("vllm:num_requests_waiting", labels, stats.num_waiting),
        Gauge("vllm:kv_cache_usage_perc", labels, stats.num_used_blocks / num_blocks),
        Counter("vllm:prompt_tokens", labels, stats.num_prompt_tokens),
        Counter("vllm:generation_tokens", labels, stats.num_generated_tokens),
        Counter("vllm:prefix_cache_queries", labels, stats.num_prompt_tokens),
        Counter("vllm:prefix_cache_hits", labels, stats.num_cached_tokens),
        Counter("vllm:external_prefix_cache_hits", labels, stats.num_restored_tokens),
        Counter("ferrule:restored_snapshots", labels, stats.num_restored_snapshots),
        Gauge("ferrule:host_cache_pages", labels, stats.num_used_host_pages),
        Counter("vllm:num_preemptions", labels, stats.num_preemptions),
        Counter("ferrule:steps", labels, stats.num_steps),
        Counter("ferrule:computed_tokens", labels, stats.num_computed_tokens),
        Counter("ferrule:late_compilations", labels, stats.num_late_compilations),
        *_speculation_metrics(stats, labels),
    ]


def _speculation_metrics(stats: Stats, labels: dict[str, str]) -> list[Metric]:
    return [
        Counter("vllm:spec_decode_num_drafts", labels, stats.num_drafts),
        Counter("vllm:spec_decode_num_draft_tokens", labels, stats.num_draft_tokens),
        Counter("vllm:spec_decode_num_accepted_tokens", labels, stats.num_accepted_tokens),
        *(
            Counter(
                "vllm:spec_decode_num_accepted_tokens_per_pos", labels | {"position": str(at)}, n
            )
            for at, n in enumerate(stats.num_accepted_by_position)
        ),
    ]


def _durations(stats: RequestStateStats) -> dict[str, float]:
    decode = stats.last_token_ts - stats.first_token_ts
    return {
        "vllm:time_to_first_token_seconds": stats.first_token_latency,
        "vllm:e2e_request_latency_seconds": stats.first_token_latency + decode,
        "vllm:request_queue_time_seconds": stats.scheduled_ts - stats.queued_ts,
        "vllm:request_prefill_time_seconds": stats.first_token_ts - stats.scheduled_ts,
        "vllm:request_decode_time_seconds": decode,
        "vllm:request_inference_time_seconds": stats.last_token_ts - stats.scheduled_ts,
    }
