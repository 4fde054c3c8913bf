"""vLLM's module path for these names."""

from ferrule.api.metrics import Counter, Gauge, Histogram, Metric

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]
