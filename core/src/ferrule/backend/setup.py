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
    """Which part of the model this worker holds, and where.

    Attributes:
        device_index: Which of the devices that this process can see to bind. None is the current
            one.
        num_local_workers: The workers that share this machine's cores and host memory, this one
            included.
    """

    tensor_rank: int = 0
    tensor_size: int = 1
    stage: int = 0
    num_stages: int = 1
    device_index: int | None = None
    num_local_workers: int = 1

    @property
    def rank(self) -> int:
        return self.stage * self.tensor_size + self.tensor_rank

    @property
    def world_size(self) -> int:
        return self.num_stages * self.tensor_size


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for.

    Attributes:
        deterministic: Logits must not depend on batching, chunking, preemption or cache hits, to
            the bit.
        memory_utilization: The share of the device's memory that this engine may hold:
            `gpu_memory_utilization`.
        quantization: The format that the layers' dense weights are rounded to: "fp8", "q8_0" or
            "q4_0".
        fp8_cache: Keys and values are stored as e4m3, with a scale for each token and head.
        expert_parallel: Each tensor rank holds whole experts, so a token may have a share in none
            of a rank's. A backend with the feature of that name spends no work on shares of zero.
        backend_options: Plain data for the chosen backend, which lists the names and checks the
            values.
        placement: It is the default unless the backend has the feature "parallel".
        num_adapter_slots: `max_loras`, or 0 with LoRA off, as it is unless the backend has the
            feature "lora".
        adapts_experts: With LoRA, routers have slots too, and experts run a reference with slots.
        processed_logprobs: The core reports the logprobs that tokens were sampled with.
        routed_experts: The graph also gives each router's shares, and programs the chosen experts.
    """

    enforce_eager: bool = False
    deterministic: bool = False
    memory_utilization: float = 0.92
    quantization: str | None = None
    fp8_cache: bool = False
    expert_parallel: bool = False
    backend_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    placement: Placement = field(default_factory=Placement)
    num_adapter_slots: int = 0
    max_adapter_rank: int = 16
    adapts_experts: bool = False
    processed_logprobs: bool = False
    routed_experts: bool = False

    def flag(self, name: str, default: bool = False) -> bool:
        """That one of `backend_options`, which must be true or false."""
        if not isinstance(value := self.backend_options.get(name, default), bool):
            raise ValueError(f"backend_options: {name} must be true or false, not {value!r}")
        return value


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options, and what the core settled from them and the model.

    Attributes:
        max_logprobs: How many of the likeliest tokens a row may ask for; at most `vocab_size`.
        cache_groups: Each has a block table. Two may have equal specs.
    """

    options: Options
    buffers: Buffers
    dtype: torch.dtype
    block_size: int
    limits: StepLimits
    vocab_size: int
    max_logprobs: int
    cache_groups: tuple[CacheSpec, ...]

    @property
    def device(self) -> torch.device:
        return self.buffers.device
