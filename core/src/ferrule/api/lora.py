"""vLLM's record of an adapter, so that imports succeed. A request that has one is refused."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
