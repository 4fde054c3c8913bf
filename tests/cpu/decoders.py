"""Graphs of two unlike layers, in sizes that fit no vector. Each is the same on every call."""

from dataclasses import replace

import torch

from ferrule import backend as fb
from ferrule.backend.graph.editor import Editor
from ferrule.models import Traced
from ferrule.models.passes.select import select_rows
from ferrule.models.recording import AttentionUse, Recording
from tests.cpu import blocks, parts
from tests.cpu.parts import HIDDEN_SIZE, MAX_LEN, VOCAB_SIZE, through

GROUPS = (
    fb.CacheSpec(num_kv_heads=2, head_dim=24),
    fb.CacheSpec(num_kv_heads=1, head_dim=16, window=21, soft_cap=5.0),
)
VARIANTS = (
    *("head_norm", "long_rotary", "around", "after", "experts", "padded", "shared"),
    *("projected", "scaled", "learned", "unnormed", "capped", "embedded", "adapted"),
    *("sharded", "starts_midway", "ends_midway"),
)


class OtherRank:
    def all_reduce(self, x):
        assert x.dtype == torch.float32
        return x + x.roll(1, dims=1) / 2


def decoder(variants="", dtype=torch.float32):
    torch.manual_seed(1)
    return _Decoder(variants.split(), dtype).graph()


def quantized_decoder():
    """With weights of every block format."""
    torch.manual_seed(1)
    made, head = _Decoder([], torch.float32), blocks.linear("q6_k", 256, VOCAB_SIZE, bias=False)
    spec = fb.EmbeddingSpec(vocab_size=VOCAB_SIZE, hidden_size=256)
    x = made.input("token_ids").apply(fb.Embedding(spec, head.weight, torch.float32), width=256)
    for i, (kind, first, second) in enumerate([("rms", "q4_k", "q8_0"), ("layer", "q5_k", "q4_0")]):
        q_size, kv_size = 4 * GROUPS[i].head_dim, GROUPS[i].num_kv_heads * GROUPS[i].head_dim
        qkv = blocks.joined(
            blocks.linear(first, 256, q_size + kv_size), blocks.linear("q6_k", 256, kv_size)
        )
        heads = made.attend(through(x, parts.norm(kind, 256), qkv), 4, i)
        x = x + through(heads, blocks.linear("q5_0", q_size, 256))
        up, down = blocks.linear(first, 256, 576), blocks.linear(second, 288, 256)
        x = x + through(x, parts.norm(kind, 256), up, parts.activation("silu", gated=True), down)
    return made.ending_in(through(x, parts.norm("rms", 256), head))


class _Decoder:
    def __init__(self, variants, dtype):
        assert set(variants) <= set(VARIANTS)
        self.has, self.dtype, self.recording = set(variants).__contains__, dtype, Recording("")
        self.other_rank, self.mlp_ops = OtherRank(), None

    def graph(self):
        size = 20 if self.has("projected") else HIDDEN_SIZE
        head = parts.linear(size, VOCAB_SIZE, self.dtype, bias=False)
        is_midway = self.has("starts_midway")
        x = self.input("embeddings", HIDDEN_SIZE) if is_midway else self.embed(head.weight)
        for index, kind in enumerate(["rms", "layer"]):
            self.recording.layer = index
            x = self.block(x, index, kind)
        self.recording.layer = None
        if self.has("ends_midway"):
            return self.ending_in(x, "hidden")
        x = x if self.has("unnormed") else self.norm(x, "rms")
        x = self.matmul(self.linear(x, size) if self.has("projected") else x, head)
        return self.ending_in(x.soft_cap(1.5 if self.has("capped") else None))

    def ending_in(self, x, name="logits"):
        self.recording.logits = x.value
        editor = Editor(self.recording.graph())
        editor.outputs = {name: x.value}
        select_rows(editor, early=True)
        return editor.graph()

    def embed(self, table):
        size, scale = table.data.shape[1], 2.5 if self.has("scaled") else 1.0
        spec = fb.EmbeddingSpec(vocab_size=VOCAB_SIZE, hidden_size=size, scale=scale)
        if self.has("sharded"):
            spec, table = replace(spec, vocab_size=40, first_id=30), fb.Weight(table.data[30:70])
        ids = self.input("token_ids")
        x = ids.apply(fb.Embedding(spec, table), width=size)
        x = self.sum(self.adapt(x, ids, spec.vocab_size, [size], first_id=spec.first_id or 0))
        x = self.linear(x, HIDDEN_SIZE) if self.has("projected") else x
        if self.has("learned"):
            spec = fb.EmbeddingSpec(vocab_size=MAX_LEN, hidden_size=HIDDEN_SIZE)
            op = fb.Embedding(spec, fb.Weight(torch.randn(MAX_LEN, HIDDEN_SIZE)))
            x = x + self.input("positions").apply(op, width=HIDDEN_SIZE)
        if self.has("embedded"):
            x = x.apply(fb.Overlay(), self.input("embeddings", x.width), self.input("is_embedded"))
        return x

    def block(self, x, index, kind):
        """The second has its attention and its MLP side by side."""

        def branch(compute, source, residual):
            if self.has("after"):
                return self.norm(residual + self.sum(compute(residual, index)), kind)
            y = self.sum(compute(self.norm(source, kind), index))
            return residual + (self.norm(y, kind) if self.has("around") else y)

        attended = branch(self.attention, x, x)
        return branch(self.mlp, x if index else attended, attended)

    def attention(self, x, index):
        cache, padding = GROUPS[index], (3, 6) if self.has("padded") else (0, 0)
        widths = [count * cache.head_dim for count in (6, cache.num_kv_heads, cache.num_kv_heads)]
        heads = self.attend(self.linear(x, *widths, padding=padding), 6, index)
        return self.linear(heads, HIDDEN_SIZE, padding=padding)

    def attend(self, qkv, num_heads, index):
        cache = GROUPS[index]
        kv_size = cache.num_kv_heads * cache.head_dim
        q, k, v = qkv.split(num_heads * cache.head_dim, kv_size, kv_size)
        if self.has("head_norm"):
            q, k = (x.apply(parts.norm(["rms", "layer"][index], cache.head_dim)) for x in (q, k))
        rotary = parts.rotary(cache.head_dim, 8)
        rows = self.input("rotary_rows" if self.has("long_rotary") else "positions")
        use = AttentionUse(parts.attention(num_heads, cache, group=index), index, fb.Value())
        self.recording.attention.append(use)
        q, k = q.apply(rotary, rows), k.apply(rotary, rows)
        return q.apply(fb.Attend(use.spec), k, v, use.cache, self.input("batch"))

    def mlp(self, x, index):
        if self.has("experts"):
            return parts.experts(HIDDEN_SIZE, 50, ["normalised", "sparse_mixer"][index])(x)
        if not (self.mlp_ops and self.has("shared")):
            self.mlp_ops = (
                parts.linear(HIDDEN_SIZE, 277 * (2 - index), self.dtype),
                parts.activation(["silu", "gelu"][index], gated=not index),
                parts.linear(277, HIDDEN_SIZE, self.dtype),
            )
        up, activation, down = self.mlp_ops
        inner = self.matmul(x, up, *[277] * (1 + activation.spec.gated))
        return self.matmul(through(inner, activation), down)

    def linear(self, x, *widths, padding=(0, 0)):
        op = parts.linear(x.width + sum(padding), sum(widths), self.dtype)
        op.spec = replace(op.spec, in_features=x.width, input_padding=padding)
        return self.matmul(x, op, *widths)

    def matmul(self, x, op, *widths):
        return self.adapt(through(x, op), x, x.width, widths or [op.spec.out_features])

    def adapt(self, y, x, depth, widths, **fields):
        if not self.has("adapted"):
            return y
        sizes = {"in_features": depth, "out_features": y.width, "widths": tuple(widths)}
        spec = fb.AdaptSpec(num_slots=3, rank=8, **sizes, **fields)
        down, up = (
            torch.randn(3, len(widths), 8, depth) / depth**0.5,
            torch.randn(3, y.width, 8) / 8,
        )
        return y.apply(fb.Adapt(spec, down, up), x, self.input("adapter_slots"))

    def norm(self, x, kind):
        return x.apply(parts.norm(kind, x.width, self.dtype))

    def sum(self, x):
        op = fb.AllReduce(fb.AllReduceSpec(num_ranks=2), self.other_rank)
        return x.apply(op) if self.has("sharded") else x

    def input(self, name, width=0):
        return Traced(self.recording, self.recording.input(name, width))
