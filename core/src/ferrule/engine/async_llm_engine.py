"""vLLM's module path for these names."""

from ferrule.api.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
