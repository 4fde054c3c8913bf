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

from .batch import Batch
from .collectives import Collectives
from .formats import fp8
from .formats.blocks import dequantize
from .rotary import rotate
from .specs import (
    Activation,
    AllReduceSpec,
    AttentionSpec,
    BlockSpec,
    DecoderSpec,
    EmbeddingSpec,
    LinearSpec,
    MLPSpec,
    NormSpec,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix. A backend meets only the formats that it lists in `weight_formats`."""

    data: Tensor
    """In the "dense" format: [out_features, in_features], contiguous, in the model's dtype.

    In one of `BLOCK_FORMATS`: [out_features, row_bytes] uint8, laid out as in a GGUF file.
    """
    format: str = "dense"
    scales: Tensor | None = None
    """In the "fp8" format, whose data is float8_e4m3fn: [out_features] float32, to multiply by."""

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The dense matrix that it stands for."""
        if self.format == "dense":
            return self.data.to(dtype)
        if self.scales is not None:
            return (self.data.float() * self.scales[:, None]).to(dtype)
        return dequantize(self.data, self.format, dtype)


class Embedding(nn.Module):
    def __init__(
        self, spec: EmbeddingSpec, weight: Weight, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is the model's, which a quantised weight does not tell."""
        super().__init__()
        self.spec, self.weight, self.dtype = spec, weight, dtype or weight.data.dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        if self.spec.first_id is None:
            return self._rows(token_ids)
        rows = token_ids - self.spec.first_id
        held = rows.clamp(0, self.spec.vocab_size - 1)
        return torch.where((held == rows)[:, None], self._rows(held), 0)

    def _rows(self, rows: Tensor) -> Tensor:
        x = Weight(self.weight.data.index_select(0, rows), self.weight.format).widened(self.dtype)
        return x if self.spec.scale == 1 else x * self.spec.scale


class Linear(nn.Module):
    def __init__(self, spec: LinearSpec, weight: Weight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.weight, self.bias = spec, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        if any(self.spec.input_padding):
            x = F.pad(x, self.spec.input_padding)
        if self.weight.format == "fp8":
            assert self.weight.scales is not None
            return fp8.linear(x, self.weight.data, self.weight.scales, self.bias)
        return F.linear(x, self.weight.widened(x.dtype), self.bias)


class JoinedLinear(nn.Module):
    """It stands for a `Linear` whose rows differ in format: the parts' outputs, side by side."""

    def __init__(self, spec: LinearSpec, parts: Iterable[nn.Module]) -> None:
        super().__init__()
        self.spec, self.parts = spec, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)


class AllReduce(nn.Module):
    def __init__(self, spec: AllReduceSpec, collectives: Collectives) -> None:
        super().__init__()
        self.spec, self.collectives = spec, collectives

    def forward(self, x: Tensor) -> Tensor:
        return self.collectives.all_reduce(x)


class Norm(nn.Module):
    """`weight` is in the model's dtype, or in float32 if that would lose some of it."""

    def __init__(self, spec: NormSpec, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.weight, self.bias = spec, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        self.spec.require("kind", "rms", "layer")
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
        activation = ACTIVATIONS[self.spec.activation]
        if self.spec.gated:
            gate, up = self.up(x).chunk(2, dim=-1)
            return self.down(activation(gate) * up)
        return self.down(activation(self.up(x)))


class SelfAttention(nn.Module):
    """`qkv` gives all query heads, then all key heads, then all value heads.

    With LoRA, it and `out` are `AdaptedLinear`.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        qkv: nn.Module,
        out: nn.Module,
        *,
        cos_sin: Tensor | None,
        index: int,
        group: int,
        query_norm: nn.Module | None = None,
        key_norm: nn.Module | None = None,
        long_cos_sin: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.qkv, self.out = spec, qkv, out
        self.cos_sin = cos_sin  # [max_model_len, rotary.dim] float32: the cosines, then the sines
        self.index = index  # into `Batch.caches`; layers of different groups may share a cache
        self.group = group  # into `Setup.cache_groups`
        self.query_norm, self.key_norm = query_norm, key_norm
        self.long_cos_sin = long_cos_sin

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        slots = _slots(batch)
        qkv = self.qkv(x, *slots)
        if self.spec.head_norm or self.spec.long_rotary:
            qkv = self._prepare_heads(qkv, batch)
        return self.out(batch.attention.attend(qkv, self, batch), *slots)

    def _prepare_heads(self, qkv: Tensor, batch: Batch) -> Tensor:
        cache = self.spec.cache
        sizes = [self.spec.num_heads, cache.num_kv_heads, cache.num_kv_heads]
        query, key, value = qkv.unflatten(1, (-1, cache.head_dim)).split(sizes, dim=1)
        query, key = _apply(self.query_norm, query), _apply(self.key_norm, key)
        if self.long_cos_sin is not None:
            assert batch.rotary_rows is not None
            cos_sin = self.long_cos_sin.index_select(0, batch.rotary_rows)
            query, key = rotate(query, cos_sin), rotate(key, cos_sin)
        return torch.cat((query, key, value), dim=1).flatten(1)


class Block(nn.Module):
    def __init__(
        self,
        spec: BlockSpec,
        *,
        attention_norm: nn.Module,
        attention: nn.Module,
        mlp_norm: nn.Module,
        mlp: nn.Module,
        attention_out_norm: nn.Module | None = None,
        mlp_out_norm: nn.Module | None = None,
        reduce: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp
        self.attention_out_norm, self.mlp_out_norm = attention_out_norm, mlp_out_norm
        self.reduce = reduce

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        slots = (batch.adapter_slots,) if self.spec.has_adapted_mlp else ()
        if self.spec.norms == "after":
            x = self.attention_norm(x + _apply(self.reduce, self.attention(x, batch)))
            return self.mlp_norm(x + _apply(self.reduce, self.mlp(x, *slots)))
        y = self.attention(self.attention_norm(x), batch)
        attended = x + _apply(self.attention_out_norm, _apply(self.reduce, y))
        y = self.mlp(self.mlp_norm(x if self.spec.parallel_residual else attended), *slots)
        return attended + _apply(self.mlp_out_norm, _apply(self.reduce, y))


class Decoder(nn.Module):
    """Token ids in, logits out. With tied embeddings, `head.weight is embedding.weight`.

    Where the spec rules out `embedding`, `norm` or `head`, that part is an `nn.Identity`.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        *,
        embedding: nn.Module,
        blocks: Iterable[nn.Module],
        norm: nn.Module,
        head: nn.Module,
        positions: nn.Module | None = None,
        project_in: nn.Module | None = None,
        project_out: nn.Module | None = None,
        reduce: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.embedding, self.blocks = embedding, nn.ModuleList(blocks)
        self.norm, self.head = norm, head
        self.positions, self.reduce = positions, reduce
        self.project_in, self.project_out = project_in, project_out

    def forward(self, batch: Batch) -> Tensor:
        """[num_seqs, vocab_size], in the model's dtype or float32."""
        x = self.embed(batch)
        for block in self.blocks:
            x = block(x, batch)
        if self.spec.ends_midway:
            return x
        x = self.norm(x.index_select(0, batch.logit_indices))
        slots = [each.index_select(0, batch.logit_indices) for each in _slots(batch)]
        logits = self.head(_apply(self.project_out, x), *slots)
        if cap := self.spec.soft_cap:
            return cap * torch.tanh(logits.float() / cap)
        return logits

    def embed(self, batch: Batch) -> Tensor:
        """The first block's input."""
        if self.spec.starts_midway:
            assert batch.embeddings is not None
            return batch.embeddings
        x = self.embedding(batch.token_ids, *_slots(batch))
        x = _apply(self.project_in, _apply(self.reduce, x))
        if self.spec.takes_embeddings:
            assert batch.embeddings is not None
            assert batch.is_embedded is not None
            x = torch.where(batch.is_embedded[:, None] != 0, batch.embeddings, x)
        return x if self.positions is None else x + self.positions(batch.positions)


def _slots(batch: Batch) -> tuple[Tensor, ...]:
    return () if batch.adapter_slots is None else (batch.adapter_slots,)


def _apply(part: nn.Module | None, x: Tensor) -> Tensor:
    return x if part is None else part(x)
