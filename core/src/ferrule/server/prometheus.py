"""`/metrics`. The engine keeps plain tallies, which become Prometheus's only when scraped."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, GCCollector, PlatformCollector, ProcessCollector
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.metrics import Counter, Gauge, Histogram, Metric

from .http.refusals import ERRORS


def make_registry(engine: AsyncLLMEngine) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(engine))
    registry.register(ERRORS)
    for collector in (ProcessCollector, PlatformCollector, GCCollector):
        collector(registry=registry)
    return registry


class _EngineCollector(Collector):
    def __init__(self, engine: AsyncLLMEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Family]:
        families: dict[str, Family] = {}
        for metric in [*self._engine.get_metrics(), *self._settings()]:
            if metric.name not in families:
                words = metric.name.partition(":")[2].replace("_", " ")
                families[metric.name] = Family(metric.name, words, type(metric).__name__.lower())
            _add_samples(families[metric.name], metric)
        return iter(families.values())

    def _settings(self) -> list[Metric]:
        info, args = self._engine._info, self._engine._args
        cache = {
            "engine": 0,
            "block_size": info.block_size,
            "num_gpu_blocks": info.num_blocks,
            "kv_cache_size_tokens": info.num_blocks * info.block_size,
            "enable_prefix_caching": args.enable_prefix_caching,
            "gpu_memory_utilization": args.gpu_memory_utilization,
        }
        running, waiting = self._engine._dispatcher.adapters_in_use()
        adapters = {
            "max_lora": str(info.num_adapter_slots),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        return [
            Gauge("vllm:cache_config_info", {name: str(x) for name, x in cache.items()}, 1),
            Gauge("vllm:lora_requests_info", adapters, time.time()),
        ]


def _add_samples(family: Family, metric: Metric) -> None:
    match metric:
        case Gauge(name, labels, value):
            family.add_sample(name, labels, value)
        case Counter(name, labels, value):
            family.add_sample(f"{name}_total", labels, value)
        case Histogram(name, labels, count, total, buckets):
            for bound, num_within in buckets.items():
                family.add_sample(f"{name}_bucket", labels | {"le": bound}, num_within)
            family.add_sample(f"{name}_count", labels, count)
            family.add_sample(f"{name}_sum", labels, total)
