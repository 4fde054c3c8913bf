"""vLLM's module path for these names."""

from ferrule.api.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
