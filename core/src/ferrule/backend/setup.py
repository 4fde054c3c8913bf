"""What a backend is told: the user's options first, then all that the core settled from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .shapes import StepLimits
from .specs import CacheSpec

if TYPE_CHECKING:
    import torch

    from .buffers import Buffers


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Which part of the model this worker holds, and where."""

    tensor_rank: int = 0
    tensor_size: int = 1
    stage: int = 0
    num_stages: int = 1
    device_index: int | None = None
    """Which of the devices that this process can see to bind. None is the current one."""
    num_local_workers: int = 1
    """The workers that share this machine's cores and host memory, this one included."""

    @property
    def rank(self) -> int:
        return self.stage * self.tensor_size + self.tensor_rank

    @property
    def world_size(self) -> int:
        return self.num_stages * self.tensor_size


@dataclass(frozen=True, kw_only=True)
class Options:
    enforce_eager: bool = False
    deterministic: bool = False
    """Logits must not depend on batching, chunking, preemption or cache hits, to the bit."""
    memory_utilization: float = 0.92
    """The share of the device's memory that this engine may hold: `gpu_memory_utilization`."""
    quantization: str | None = None
    """The format that the layers' dense weights are rounded to: "fp8", "q8_0" or "q4_0"."""
    fp8_cache: bool = False
    """Keys and values are stored as e4m3, with a scale for each token and head."""
    backend_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Plain data for the chosen backend, which lists the names and checks the values."""
    placement: Placement = field(default_factory=Placement)
    """It is the default unless the backend has the feature "parallel"."""
    num_adapter_slots: int = 0
    """`max_loras`, or 0 with LoRA off, as it is unless the backend has the feature "lora"."""
    max_adapter_rank: int = 16


@dataclass(frozen=True, kw_only=True)
class Setup:
    options: Options
    buffers: Buffers
    dtype: torch.dtype
    block_size: int
    limits: StepLimits
    vocab_size: int
    max_logprobs: int
    """How many of the likeliest tokens a row may ask for; at most `vocab_size`."""
    cache_groups: tuple[CacheSpec, ...]
    """Each has a block table. Two may have equal specs."""

    @property
    def device(self) -> torch.device:
        return self.buffers.device
