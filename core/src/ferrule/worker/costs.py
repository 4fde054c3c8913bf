"""The least that a step must read from memory and compute, op by op."""

import math
from typing import NamedTuple

from ferrule.backend import (
    AdaptSpec,
    Attention,
    AttentionSpec,
    CacheSpec,
    CausalConvSpec,
    EmbeddingSpec,
    ExpertMLPSpec,
    LatentAttentionSpec,
    LinearSpec,
    Node,
    RotarySpec,
    ScanSpec,
    Work,
)


class StepSize(NamedTuple):
    """Sequences that each bring the last `query_len` tokens of a context, and sample once."""

    num_seqs: int
    query_len: int
    context_len: int

    def num_rows(self, node: Node) -> int:
        return self.num_seqs * (1 if node.outputs[0].rows == "logits" else self.query_len)


class Cost(NamedTuple):
    """Activations count for nothing, since they may never leave the chip's cache.

    Attributes:
        num_operations: Multiplications and additions.
    """

    weight_bytes: float = 0
    cache_bytes: float = 0
    num_operations: float = 0

    @property
    def num_bytes(self) -> float:
        return self.weight_bytes + self.cache_bytes


def cost_of(work: Work, node: Node, step: StepSize, attention: Attention) -> Cost:
    """`work` is one of `node`'s. Tokens pick experts at random, and all use one LoRA adapter."""
    spec, held, num_rows = work.spec, work.weight_bytes, step.num_rows(node)
    match spec:
        case LinearSpec():
            return Cost(held, 0, 2 * num_rows * spec.in_features * spec.out_features)
        case EmbeddingSpec():
            return Cost(held * min(num_rows / spec.vocab_size, 1))
        case RotarySpec():
            return Cost()  # all layers read the same few rows
        case ExpertMLPSpec():
            share_read = 1 - (1 - spec.num_active / spec.num_experts) ** num_rows
            size = (spec.num_up_parts + 1) * spec.hidden_size * spec.inner_size
            return Cost(held * share_read, 0, 2 * num_rows * spec.num_active * size)
        case AdaptSpec():
            depth = spec.in_features if spec.first_id is None else 1
            size = spec.rank * (len(spec.widths) * depth + spec.out_features)
            return Cost(size * attention.setup.dtype.itemsize, 0, 2 * num_rows * size)
        case AttentionSpec():
            positions = range(step.context_len - step.query_len, step.context_len)
            num_seen = [_num_seen(spec.cache, position) for position in positions]
            width = spec.head_dim + (spec.cache.latent_dim or spec.head_dim)
            size = step.num_seqs * sum(num_seen) * width
            if isinstance(spec, LatentAttentionSpec):
                size += num_rows * spec.latent_dim * (spec.key_dim + spec.value_dim)
            read = step.num_seqs * (num_seen[0] - 1) * token_bytes(spec.cache, attention)
            return Cost(held, read, 2 * size * spec.num_heads)
        case CausalConvSpec() | ScanSpec():  # each value of a state takes two multiply-adds
            size = math.prod(spec.state_shape)
            return Cost(held, step.num_seqs * size * 4, 4 * num_rows * size)
    return Cost(held)


def _num_seen(spec: CacheSpec, position: int) -> int:
    window = spec.window or position + 1
    return position % window + 1 if spec.is_chunked else min(position + 1, window)


def token_bytes(spec: CacheSpec, attention: Attention) -> float:
    """What one token takes in one layer's cache."""
    return attention.bytes_per_block(spec) / attention.setup.block_size
