"""vLLM's module path for these names."""

from ferrule.api.lora import LoRARequest

__all__ = ["LoRARequest"]
