"""vLLM's module paths."""
