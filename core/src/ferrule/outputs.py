"""vLLM's module path for these names."""

from ferrule.api.outputs import ChatMessage, CompletionOutput, RequestOutput, ToolCall

__all__ = ["ChatMessage", "CompletionOutput", "RequestOutput", "ToolCall"]
