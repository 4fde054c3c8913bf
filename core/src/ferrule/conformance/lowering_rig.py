"""A decoder of a few blocks, built by hand so that any one field of a spec can be turned on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from ferrule.backend import (
    BLOCK_FORMATS,
    MLP,
    AttentionSpec,
    Backend,
    Block,
    BlockSpec,
    CacheSpec,
    Decoder,
    DecoderSpec,
    Embedding,
    EmbeddingSpec,
    Experts,
    ExpertsSpec,
    Linear,
    LinearSpec,
    MLPSpec,
    Norm,
    NormSpec,
    RotarySpec,
    SelfAttention,
    Setup,
    Shape,
    Weight,
    padded,
)
from ferrule.backend.formats import fp8
from ferrule.backend.formats.blocks import dequantize
from ferrule.backend.specs import Activation
from ferrule.worker.worker import lower

from .attention_rig import AttentionRig, Chunk
from .check import require
from .reference import rotary_angles
from .target import part_setup

_WIDTH = 256  # one block of a K-quant
_VOCAB_SIZE = 259
_NUM_POSITIONS = 1280
_NUM_BLOCKS = 3
# The router reads the embedding's first channels, which hold these in some order and which no
# block writes to. Rounding thus never sends a token to another expert.
_SCORES = (2.0, 1.5, 1.0, 0.2)
_NUM_EXPERTS = len(_SCORES)
_CACHE = CacheSpec(num_kv_heads=2, head_dim=64)
_LENGTHS = (3, 9, 2, 6, 4, 5, 7)
# Where a block keeps its float16 units, and the ratio that centres its values on zero.
_UNITS = {"q4_k": {0: 1.0, 2: 7.5}, "q5_k": {0: 1.0, 2: 15.5}, "q6_k": {208: 1.0}}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The defaults make a Llama."""

    format: str = "dense"
    embedding_scale: float = 1.0
    embedding_size: int | None = None
    learned_positions: bool = False
    takes_embeddings: bool = False
    head_norms: bool = False
    long_rotary: bool = False
    norms: Literal["before", "after", "around"] = "before"
    activation: Activation = "silu"
    routing: Literal["softmax", "normalised", "sparse_mixer"] | None = None
    logits_cap: float | None = None

    @property
    def attention(self) -> AttentionSpec:
        rotary, norm = RotarySpec(dim=_CACHE.head_dim), _norm_spec(_CACHE.head_dim)
        return AttentionSpec(
            num_heads=_WIDTH // _CACHE.head_dim,
            scale=_CACHE.head_dim**-0.5,
            cache=_CACHE,
            rotary=None if self.long_rotary else rotary,
            long_rotary=rotary if self.long_rotary else None,
            head_norm=norm if self.head_norms else None,
        )


def lowered_logits(
    backend: Backend, variant: Variant, change: Callable[[Decoder], None] = lambda _: None
) -> Tensor:
    """Of a few seeded prompts, as [num_prompts, vocab_size] float32 on the host."""
    setup = part_setup(backend, cache_groups=(_CACHE,), vocab_size=_VOCAB_SIZE)
    change(portable := _Builder(variant, setup).decoder())
    decoder = lower(portable, backend, setup)
    rig = _DecoderRig(backend, variant, decoder)  # as in the engine, `attention` follows `lower`
    rig.step([(rig.context(length), length) for length in _LENGTHS])
    return torch.cat(rig.logits)


class _DecoderRig(AttentionRig):
    def __init__(self, backend: Backend, variant: Variant, decoder: nn.Module) -> None:
        super().__init__(backend, [variant.attention] * _NUM_BLOCKS, num_blocks=32)
        self.logits: list[Tensor] = []
        self._variant, self._decoder = variant, decoder

    def _run(self, chunks: list[Chunk], bucket: Shape, verify: bool) -> None:
        layout, device = self._layout(chunks, bucket), self.setup.device
        # A token's id follows from its prompt's length and its position, however steps are split.
        lengths = np.repeat([len(c) for c, _ in chunks], layout.query_lens).astype(np.int32)
        ids = padded((37 * lengths + 11 * layout.positions) % _VOCAB_SIZE, bucket.num_tokens)
        token_ids = torch.from_numpy(ids)
        batch = replace(self._batch(layout), token_ids=token_ids.to(device))
        if self._variant.long_rotary:
            rows = padded(100 + 5 * layout.positions, bucket.num_tokens)
            batch = replace(batch, rotary_rows=torch.from_numpy(rows).to(device))
        if self._variant.takes_embeddings:
            table = torch.randn(_VOCAB_SIZE, _WIDTH, generator=torch.Generator().manual_seed(1))
            embeddings = table[token_ids].to(self.setup.dtype).to(device)
            is_embedded = (token_ids % 3 != 0).int().to(device)
            batch = replace(batch, embeddings=embeddings, is_embedded=is_embedded)

        logits, wanted = self._decoder(batch), (bucket.num_seqs, _VOCAB_SIZE)
        require(logits.shape == wanted, f"the logits are {list(logits.shape)}, not {list(wanted)}")
        on_host = torch.tensor(logits.float().numpy(force=True))
        for (context, count), row in zip(chunks, on_host, strict=False):
            context.num_computed += count
            if context.num_computed == len(context):
                self.logits.append(row[None])


class _Builder:
    """Its weights are the same on any device and in any dtype."""

    def __init__(self, variant: Variant, setup: Setup) -> None:
        self._variant, self._setup = variant, setup
        self._generator = torch.Generator().manual_seed(0)

    def decoder(self) -> Decoder:
        variant = self._variant
        outer = variant.embedding_size or _WIDTH
        format = "dense" if variant.format == "fp8" or variant.routing else variant.format
        embedding = self._embedding(_VOCAB_SIZE, outer, format, variant.embedding_scale)
        parts: dict[str, nn.Module] = {
            "embedding": embedding,
            "norm": self._norm(_WIDTH),
            "head": self._linear(_VOCAB_SIZE, outer, format),
        }
        if variant.learned_positions:
            parts["positions"] = self._embedding(_NUM_POSITIONS, _WIDTH, "dense", 1.0)
        if variant.embedding_size:
            parts["project_in"] = self._linear(_WIDTH, outer, "dense")
            parts["project_out"] = self._linear(outer, _WIDTH, "dense")
        spec = DecoderSpec(
            vocab_size=_VOCAB_SIZE,
            hidden_size=_WIDTH,
            embedding_size=variant.embedding_size,
            learned_positions=variant.learned_positions,
            takes_embeddings=variant.takes_embeddings,
            soft_cap=variant.logits_cap,
        )
        return Decoder(spec, blocks=map(self._block, range(_NUM_BLOCKS)), **parts)

    def _block(self, index: int) -> Block:
        roles = ["attention_norm", "mlp_norm"]
        roles += ["attention_out_norm", "mlp_out_norm"] * (self._variant.norms == "around")
        return Block(
            BlockSpec(norms=self._variant.norms),
            attention=self._attention(index),
            mlp=self._mlp(),
            **{role: self._norm(_WIDTH) for role in roles},
        )

    def _attention(self, index: int) -> SelfAttention:
        spec, format = self._variant.attention, self._variant.format
        angles = rotary_angles(_NUM_POSITIONS, _CACHE.head_dim, 100.0)
        table = torch.cat((angles.cos(), angles.sin()), dim=1).to(self._setup.device)
        return SelfAttention(
            spec,
            self._linear(_WIDTH + 2 * _CACHE.num_kv_heads * _CACHE.head_dim, _WIDTH, format),
            _product(self._weight(_WIDTH, _WIDTH, format, 2.0, is_output=True), _WIDTH),
            cos_sin=table if spec.rotary else None,
            long_cos_sin=table if spec.long_rotary else None,
            query_norm=self._norm(_CACHE.head_dim) if spec.head_norm else None,
            key_norm=self._norm(_CACHE.head_dim) if spec.head_norm else None,
            index=index,
            group=0,
        )

    def _mlp(self) -> nn.Module:
        variant, count = self._variant, _NUM_EXPERTS if self._variant.routing else 1
        up = self._weight(count * 2 * _WIDTH, _WIDTH, variant.format, 1.0)
        down = self._weight(count * _WIDTH, _WIDTH, variant.format, 2.0, is_output=True)
        if not variant.routing:
            spec = MLPSpec(activation=variant.activation, gated=True)
            return MLP(spec, _product(up, _WIDTH), _product(down, _WIDTH))
        experts = ExpertsSpec(
            num_experts=count,
            num_active=2,
            hidden_size=_WIDTH,
            inner_size=_WIDTH,
            activation=variant.activation,
            routing=variant.routing,
            jitter=0.2 * (variant.routing == "sparse_mixer"),
        )
        router = Weight(self._dense(torch.eye(count, _WIDTH)))
        return Experts(experts, _product(router, _WIDTH), up, down)

    def _embedding(self, num_rows: int, width: int, format: str, scale: float) -> Embedding:
        spec = EmbeddingSpec(vocab_size=num_rows, hidden_size=width, scale=scale)
        table = self._weight(num_rows, width, format, width**0.5 / scale)
        if self._variant.routing:
            orders = self._normal(num_rows, _NUM_EXPERTS).argsort(dim=1)
            scores = torch.tensor(_SCORES)[orders]
            table = Weight(torch.cat((self._dense(scores), table.data[:, _NUM_EXPERTS:]), dim=1))
        return Embedding(spec, table, self._setup.dtype)

    def _linear(self, num_rows: int, width: int, format: str, gain: float = 1.0) -> Linear:
        return _product(self._weight(num_rows, width, format, gain), width)

    def _norm(self, size: int) -> Norm:
        gain = 1 + 0.5 * self._normal(size)
        gain[:_NUM_EXPERTS] = 1
        return Norm(_norm_spec(size), self._dense(gain))

    def _weight(
        self, num_rows: int, width: int, format: str, gain: float, *, is_output: bool = False
    ) -> Weight:
        spread, device = gain / width**0.5, self._setup.device
        is_blocks = format in BLOCK_FORMATS
        if is_blocks:
            values = self._blocks(num_rows, width, format, spread)
        else:
            values = spread * self._normal(num_rows, width)
        if is_output:
            values.unflatten(0, (-1, _WIDTH))[:, :_NUM_EXPERTS] = 0
        if is_blocks:
            return Weight(values.to(device), format)
        if format == "fp8":
            data, scales = fp8.quantize_rows(values)
            return Weight(data.to(device), format, scales.to(device))
        return Weight(self._dense(values))

    def _blocks(self, num_rows: int, width: int, format: str, spread: float) -> Tensor:
        """Random bytes, but for the units, which give the values that spread."""
        num_values, num_bytes = BLOCK_FORMATS[format]
        shape = (num_rows * width // num_values, num_bytes)
        blocks = torch.randint(256, shape, dtype=torch.uint8, generator=self._generator)
        sizes = 0.5 + torch.rand(len(blocks), 1, generator=self._generator)

        def with_unit(unit: float) -> Tensor:
            for at, ratio in _UNITS.get(format, {0: 1.0}).items():
                blocks[:, at : at + 2] = (unit * ratio * sizes).half().view(torch.uint8)
            return blocks.view(num_rows, -1)

        return with_unit(spread / float(dequantize(with_unit(1)[:8], format, torch.float32).std()))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _dense(self, values: Tensor) -> Tensor:
        return values.bfloat16().to(self._setup.dtype).to(self._setup.device)


def _norm_spec(size: int) -> NormSpec:
    return NormSpec(kind="rms", size=size, eps=1e-5)


def _product(weight: Weight, width: int) -> Linear:
    return Linear(LinearSpec(in_features=width, out_features=len(weight.data)), weight)
