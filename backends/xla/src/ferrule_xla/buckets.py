"""The warm-up list. Each bucket is a program of the whole model, so there are few."""

from collections.abc import Mapping
from typing import Any

from ferrule.backend import Shape, StepLimits

OPTION_NAMES = frozenset({"decode_buckets", "token_buckets", "context_buckets"})

_PROMPT_SEQS = 32  # the sequences in a step with a prompt, and the prompt tokens that it can score


def check_options(options: Mapping[str, Any]) -> None:
    for name in OPTION_NAMES & options.keys():
        sizes = options[name]
        is_list = isinstance(sizes, list | tuple) and len(sizes) > 0
        if not is_list or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(
                f"backend_options: {name} must be a list of positive integers, "
                f"such as [8, 64], not {sizes!r}"
            )


def shapes(limits: StepLimits, block_size: int, options: Mapping[str, Any]) -> set[Shape]:
    """Steps of decodes alone and steps with prompts, at each length of context."""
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
