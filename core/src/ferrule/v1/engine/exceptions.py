"""vLLM's module path for these names."""

from ferrule.api.feed import EngineDeadError

__all__ = ["EngineDeadError"]
