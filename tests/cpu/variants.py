"""Changes to `parts.decoder()`, each of which brings in a field of a spec."""

from dataclasses import replace

import torch
from torch import nn

from ferrule import backend as fb
from tests.cpu import parts
from tests.cpu.parts import HIDDEN_SIZE, MAX_LEN, VOCAB_SIZE


def change(part, **fields):
    part.spec = replace(part.spec, **fields)


def table(num_rows, width):
    spec = fb.EmbeddingSpec(vocab_size=num_rows, hidden_size=width)
    return fb.Embedding(spec, fb.Weight(torch.randn(num_rows, width)))


def head_norm(decoder):
    for block, kind in zip(decoder.blocks, ["rms", "layer"], strict=True):
        layer = block.attention
        layer.query_norm, layer.key_norm = (
            parts.norm(kind, layer.spec.cache.head_dim) for _ in range(2)
        )
        change(layer, head_norm=layer.key_norm.spec)


def long_rotary(decoder):
    for layer in (block.attention for block in decoder.blocks):
        layer.cos_sin, layer.long_cos_sin = None, layer.cos_sin
        change(layer, rotary=None, long_rotary=layer.spec.rotary)


def around(decoder):
    for block in decoder.blocks:
        block.attention_out_norm = parts.norm("rms", HIDDEN_SIZE)
        block.mlp_out_norm = parts.norm("layer", HIDDEN_SIZE)
        change(block, norms="around")


def after(decoder):
    for block in decoder.blocks:
        change(block, norms="after")


def experts(decoder):
    for block, routing in zip(decoder.blocks, ["normalised", "sparse_mixer"], strict=True):
        block.mlp = parts.experts(HIDDEN_SIZE, 50, routing)


def padded(decoder):
    for block in decoder.blocks:
        for name in ("qkv", "out"):
            spec = replace(getattr(block.attention, name).spec, input_padding=(3, 6))
            linear = parts.linear(spec.in_features + 9, spec.out_features)
            linear.spec = spec
            setattr(block.attention, name, linear)


def projected(decoder):
    decoder.embedding, decoder.head = table(VOCAB_SIZE, 20), parts.linear(20, VOCAB_SIZE)
    decoder.project_in = parts.linear(20, HIDDEN_SIZE)
    decoder.project_out = parts.linear(HIDDEN_SIZE, 20)
    change(decoder, embedding_size=20)


def scaled(decoder):
    change(decoder.embedding, scale=2.5)


def learned(decoder):
    decoder.positions = table(MAX_LEN, HIDDEN_SIZE)
    change(decoder, learned_positions=True)


def unnormed(decoder):
    decoder.norm = nn.Identity()
    change(decoder, has_final_norm=False)


def capped(decoder):
    change(decoder, soft_cap=1.5)


def embedded(decoder):
    change(decoder, takes_embeddings=True)


class OtherRank:
    def all_reduce(self, x):
        assert x.dtype == torch.float32
        return x + x.roll(1, dims=1) / 2


def sharded(decoder):
    reduce = fb.AllReduce(fb.AllReduceSpec(num_ranks=2), OtherRank())
    for part in (decoder, *decoder.blocks):
        part.reduce = reduce
        change(part, is_sharded=True)
    shard = table(40, decoder.embedding.spec.hidden_size)
    change(shard, first_id=30, scale=decoder.embedding.spec.scale)
    decoder.embedding = shard


def starts_midway(decoder):
    decoder.embedding = nn.Identity()
    change(decoder, starts_midway=True)


def ends_midway(decoder):
    decoder.norm, decoder.head = nn.Identity(), nn.Identity()
    change(decoder, ends_midway=True)


_BLOCKS = [head_norm, long_rotary, around, after, experts, padded]
_ENDS = [projected, scaled, learned, unnormed, capped, embedded]
_RANKS = [sharded, starts_midway, ends_midway]
VARIANTS = {each.__name__: each for each in _BLOCKS + _ENDS + _RANKS}


def variant(names):
    """The same model on every call."""
    decoder = parts.decoder()
    for name in names.split():
        VARIANTS[name](decoder)
    return decoder


def adapted():
    """With three LoRA slots. It is no variant, since its batches must name their slots."""

    def adapt(base, *widths):
        depth, width = base.spec.in_features, base.spec.out_features
        spec = fb.AdaptedLinearSpec(
            in_features=depth, out_features=width, widths=widths or (width,), num_slots=3, rank=8
        )
        down = torch.randn(3, len(spec.widths), 8, depth) / depth**0.5
        return fb.AdaptedLinear(spec, base, down, torch.randn(3, width, 8) / 8)

    decoder = parts.decoder()
    for block in decoder.blocks:
        layer, mlp, cache = block.attention, block.mlp, block.attention.spec.cache
        kv_size = cache.num_kv_heads * cache.head_dim
        layer.qkv = adapt(layer.qkv, layer.out.spec.in_features, kv_size, kv_size)
        layer.out = adapt(layer.out)
        widths = [mlp.down.spec.in_features] * (1 + mlp.spec.gated)
        block.mlp = fb.AdaptedMLP(mlp.spec, adapt(mlp.up, *widths), adapt(mlp.down))
        change(block, has_adapted_mlp=True)
    decoder.head = adapt(decoder.head)
    sizes = replace(decoder.head.spec, in_features=parts.VOCAB_SIZE, out_features=parts.HIDDEN_SIZE)
    down, up = torch.randn(3, 1, 8, parts.VOCAB_SIZE), torch.randn(3, parts.HIDDEN_SIZE, 8) / 8
    spec = replace(sizes, widths=(parts.HIDDEN_SIZE,))
    decoder.embedding = fb.AdaptedEmbedding(spec, decoder.embedding, down, up)
    return decoder
