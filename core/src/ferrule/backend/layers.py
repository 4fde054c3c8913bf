"""The parts of a decoder, in portable PyTorch.

Each has a frozen `spec` and named weights. They are the reference for every kernel, and what
runs wherever `Backend.lower` leaves a part alone.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import fp8
from .batch import Batch
from .specs import (
    Activation,
    AttentionSpec,
    BlockSpec,
    DecoderSpec,
    EmbeddingSpec,
    LinearSpec,
    MLPSpec,
    NormSpec,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix. A backend meets only the formats that it lists in `weight_formats`."""

    data: Tensor
    """In the "dense" format: [out_features, in_features], contiguous, in the model's dtype."""
    format: str = "dense"
    scales: Tensor | None = None
    """In the "fp8" format, whose data is float8_e4m3fn: [out_features] float32, to multiply by."""


class Embedding(nn.Module):
    def __init__(self, spec: EmbeddingSpec, weight: Weight) -> None:
        super().__init__()
        self.spec, self.weight = spec, weight

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight.data.index_select(0, token_ids)


class Linear(nn.Module):
    def __init__(self, spec: LinearSpec, weight: Weight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.weight, self.bias = spec, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.format == "fp8":
            assert self.weight.scales is not None
            return fp8.linear(x, self.weight.data, self.weight.scales, self.bias)
        return F.linear(x, self.weight.data, self.bias)


class Norm(nn.Module):
    def __init__(self, spec: NormSpec, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.weight, self.bias = spec, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        y = x.float()
        if self.spec.kind == "layer":
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.spec.eps) * self.weight
        return (y if self.bias is None else y + self.bias).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, spec: MLPSpec, up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.spec, self.up, self.down = spec, up, down

    def forward(self, x: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.spec.activation]
        if self.spec.gated:
            gate, up = self.up(x).chunk(2, dim=-1)
            return self.down(activation(gate) * up)
        return self.down(activation(self.up(x)))


class SelfAttention(nn.Module):
    """`qkv` gives all query heads, then all key heads, then all value heads."""

    def __init__(
        self,
        spec: AttentionSpec,
        qkv: nn.Module,
        out: nn.Module,
        *,
        cos_sin: Tensor | None,
        index: int,
        group: int,
    ) -> None:
        super().__init__()
        self.spec, self.qkv, self.out = spec, qkv, out
        self.cos_sin = cos_sin  # [max_model_len, rotary.dim] float32: the cosines, then the sines
        self.index = index  # into `Batch.caches`
        self.group = group  # into `Setup.cache_groups`

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out(batch.attention.attend(self.qkv(x), self, batch))


class Block(nn.Module):
    def __init__(
        self,
        spec: BlockSpec,
        *,
        attention_norm: nn.Module,
        attention: nn.Module,
        mlp_norm: nn.Module,
        mlp: nn.Module,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = x + self.attention(self.attention_norm(x), batch)
        return attended + self.mlp(self.mlp_norm(x if self.spec.parallel_residual else attended))


class Decoder(nn.Module):
    """Token ids in, logits out. With tied embeddings, `head.weight is embedding.weight`."""

    def __init__(
        self,
        spec: DecoderSpec,
        *,
        embedding: nn.Module,
        blocks: Iterable[nn.Module],
        norm: nn.Module,
        head: nn.Module,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.embedding, self.blocks = embedding, nn.ModuleList(blocks)
        self.norm, self.head = norm, head

    def forward(self, batch: Batch) -> Tensor:
        """[num_seqs, vocab_size], in the model's dtype or float32."""
        x = self.embedding(batch.token_ids)
        for block in self.blocks:
            x = block(x, batch)
        return self.head(self.norm(x.index_select(0, batch.logit_indices)))
