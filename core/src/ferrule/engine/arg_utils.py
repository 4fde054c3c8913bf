"""vLLM's module path for these names."""

from ferrule.api.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
