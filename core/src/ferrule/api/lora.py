"""Naming a LoRA adapter: vLLM's `LoRARequest`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    """From 1. With the path, it tells adapters apart."""
    lora_path: str = ""
    """The folder that PEFT saved, or its name on the hub."""
    base_model_name: str | None = None
    """Only for a server's list of models."""
    load_inplace: bool = False
    """Has `add_lora` read it anew. A folder that was saved again is read again in any case."""

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
