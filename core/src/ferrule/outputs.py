"""vLLM's module path for these names."""

from ferrule.api.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
