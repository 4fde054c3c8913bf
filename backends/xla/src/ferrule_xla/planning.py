"""Declarations and buckets. They need no torch_xla, and are enough for `ferrule plan`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ferrule.backend import (
    WEIGHT_FORMATS,
    Backend,
    Buckets,
    Graph,
    Graphs,
    Memory,
    Options,
    Setup,
    Shape,
    StepLimits,
    TiledExperts,
    chunk_scans,
    lower_layers,
)

PROGRAM_BYTES = 2**29  # a TPU keeps the programs' code in the same memory
_PROMPT_SEQS = 32  # the sequences in a step with a prompt, and the prompt tokens that it can score
_BUCKET_OPTIONS = frozenset({"decode_buckets", "token_buckets", "context_buckets"})


class PlannedBackend(Backend):
    device = torch.device("meta")
    dtypes = (torch.bfloat16, torch.float32)
    weight_formats = Backend.weight_formats | {*WEIGHT_FORMATS}
    features = Backend.features | {"parallel", "lora", "pooling", "recurrent"}
    features |= {"weight_updates", "processed_logprobs"}
    features |= {"attention_sinks", "chunked_attention", "latent_attention"}
    option_names = _BUCKET_OPTIONS | {"dequantize"}
    max_num_batched_tokens = 512
    max_num_seqs = 64
    pads_pooling = True

    def __init__(self, options: Options, memory_bytes: int = 0) -> None:
        super().__init__(options)
        if options.flag("dequantize"):
            self.weight_formats = Backend.weight_formats
        for name in _BUCKET_OPTIONS & options.backend_options.keys():
            sizes = options.backend_options[name]
            is_list = isinstance(sizes, list | tuple) and len(sizes) > 0
            if not is_list or not all(type(size) is int and size > 0 for size in sizes):
                raise ValueError(
                    f"backend_options: {name} must be a list of positive integers, "
                    f"such as [8, 64], not {sizes!r}"
                )

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if isinstance(module, Graph):
            return lower_layers(chunk_scans(module), partial(self.lower, setup=setup))
        return TiledExperts(module) if TiledExperts.covers(module) else module

    def graphs(self, setup: Setup) -> Graphs:
        return PlannedGraphs(setup)

    def memory(self, setup: Setup) -> Memory:
        return _TpuMemory(setup)


class PlannedGraphs(Graphs):
    can_branch = False

    def buckets(self) -> Buckets:
        setup = self.setup
        return Buckets(shapes(setup.limits, setup.block_size, setup.options.backend_options))


class _TpuMemory(Memory):
    def reserve_bytes(self) -> int:
        return PROGRAM_BYTES


def shapes(limits: StepLimits, block_size: int, options: Mapping[str, Any]) -> set[Shape]:
    """Steps of decodes and of prompts, at each length of context."""
    decodes = options.get("decode_buckets") or _ladder(1, limits.max_num_seqs, 8)
    tokens = options.get("token_buckets") or _ladder(128, limits.max_num_tokens, 4)
    longest = limits.max_seq_blocks * block_size
    contexts = [*(options.get("context_buckets") or _ladder(512, longest, 4)), longest]

    sizes = [(min(size, limits.max_num_seqs), size, 1) for size in decodes]
    sizes += [(size, _PROMPT_SEQS, size) for size in tokens]
    return {
        limits.shape(*size, -(-context // block_size)) for size in sizes for context in contexts
    }


def _ladder(first: int, last: int, ratio: int) -> list[int]:
    return [min(first * ratio**rung, last) for rung in range(last.bit_length())]
