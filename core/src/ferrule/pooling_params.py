"""vLLM's module path for this name."""

from ferrule.api.pooling_params import PoolingParams

__all__ = ["PoolingParams"]
