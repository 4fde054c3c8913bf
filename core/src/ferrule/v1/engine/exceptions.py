"""vLLM's module path for these names."""

from ferrule.frontend.output_stream import EngineDeadError

__all__ = ["EngineDeadError"]
