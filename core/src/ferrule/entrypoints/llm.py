"""vLLM's module path for these names."""

from ferrule.api.llm import LLM

__all__ = ["LLM"]
