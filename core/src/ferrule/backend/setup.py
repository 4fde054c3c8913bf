"""What a backend is told: the user's options first, then all that the core settled from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .shapes import StepLimits
from .specs import CacheSpec

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Options:
    enforce_eager: bool = False
    deterministic: bool = False
    """Logits must not depend on batching, chunking, preemption or cache hits, to the bit."""
    memory_utilization: float = 0.92
    """The share of the device's memory that this engine may hold: `gpu_memory_utilization`."""
    quantization: str | None = None
    """The format that the layers' dense weights are rounded to as they load: "fp8"."""
    fp8_cache: bool = False
    """Keys and values are stored as e4m3, unscaled, and saturate at its range."""
    backend_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Plain data for the chosen backend, which lists the names and checks the values."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    options: Options
    device: torch.device
    dtype: torch.dtype
    block_size: int
    limits: StepLimits
    vocab_size: int
    max_logprobs: int
    """How many of the likeliest tokens a row may ask for; at most `vocab_size`."""
    cache_groups: tuple[CacheSpec, ...]
