"""Random layers and batches, for comparing the native code with the core's portable layers."""

import numpy as np
import torch

from ferrule import backend as fb
from tests.cpu.blocks import joined
from tests.cpu.blocks import linear as block_linear
from tests.cpu.blocks import weight as block_weight

VOCAB_SIZE, HIDDEN_SIZE, MAX_LEN = 101, 43, 640


def make_setup(dtype=torch.float32, *, block_size=16, groups=(), vocab_size=VOCAB_SIZE):
    return fb.Setup(
        options=fb.Options(),
        device=torch.device("cpu"),
        dtype=dtype,
        block_size=block_size,
        limits=fb.StepLimits(
            max_num_tokens=1024, max_num_seqs=64, max_seq_blocks=MAX_LEN // block_size
        ),
        vocab_size=vocab_size,
        max_logprobs=vocab_size,
        cache_groups=tuple(groups),
    )


def linear(in_features, out_features, dtype=torch.float32, *, bias=True):
    data = (torch.randn(out_features, in_features) / in_features**0.5).to(dtype)
    spec = fb.LinearSpec(in_features=in_features, out_features=out_features)
    return fb.Linear(spec, fb.Weight(data), torch.randn(out_features).to(dtype) if bias else None)


def norm(kind, size, dtype=torch.float32):
    bias = torch.randn(size).to(dtype) if kind == "layer" else None
    spec = fb.NormSpec(kind=kind, size=size, eps=1e-5)
    return fb.Norm(spec, (1 + torch.randn(size) / 4).to(dtype), bias)


def mlp(size, inner_size, activation, gated, dtype=torch.float32):
    spec = fb.MLPSpec(activation=activation, gated=gated)
    up = linear(size, inner_size * (1 + gated), dtype)
    return fb.MLP(spec, up, linear(inner_size, size, dtype))


def experts(size, inner_size, routing="softmax", *, format=torch.float32):
    """Three of five, the same on every call. `format` is a dtype, or the name of a block format."""
    torch.manual_seed(3)

    def weight(*sizes):
        is_dense = isinstance(format, torch.dtype)
        return linear(*sizes, format).weight if is_dense else block_weight(format, *sizes)

    spec = fb.ExpertsSpec(
        num_experts=5,
        num_active=3,
        hidden_size=size,
        inner_size=inner_size,
        activation="silu",
        routing=routing,
        jitter=0.3,
    )
    up, down = weight(size, 5 * 2 * inner_size), weight(inner_size, 5 * size)
    return fb.Experts(spec, linear(size, 5), up, down)


def attention(num_heads, cache, rotary_dim, dtype=torch.float32, *, index=0, group=0):
    rotary, cos_sin = None, None
    if rotary_dim:
        angles = torch.outer(torch.arange(MAX_LEN), 0.7 ** torch.arange(rotary_dim // 2))
        rotary, cos_sin = fb.RotarySpec(dim=rotary_dim), torch.cat((angles.cos(), angles.sin()), 1)
    scale = cache.head_dim**-0.5
    return fb.SelfAttention(
        fb.AttentionSpec(num_heads=num_heads, scale=scale, cache=cache, rotary=rotary),
        linear(HIDDEN_SIZE, (num_heads + 2 * cache.num_kv_heads) * cache.head_dim, dtype),
        linear(num_heads * cache.head_dim, HIDDEN_SIZE, dtype),
        cos_sin=cos_sin,
        index=index,
        group=group,
    )


GROUPS = (
    fb.CacheSpec(num_kv_heads=2, head_dim=24),
    fb.CacheSpec(num_kv_heads=1, head_dim=16, window=21, soft_cap=5.0),
)


def decoder(dtype=torch.float32):
    """The same model on every call: two unlike blocks, and tied embeddings."""
    torch.manual_seed(1)
    head = linear(HIDDEN_SIZE, VOCAB_SIZE, dtype, bias=False)
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE}
    blocks = [
        fb.Block(
            fb.BlockSpec(parallel_residual=bool(i)),
            attention_norm=norm(kind, HIDDEN_SIZE, dtype),
            attention=attention(6, GROUPS[i], 8, dtype, index=i, group=i),
            mlp_norm=norm(kind, HIDDEN_SIZE, dtype),
            mlp=mlp(HIDDEN_SIZE, 277, activation, not i, dtype),
        )
        for i, (kind, activation) in enumerate([("rms", "silu"), ("layer", "gelu")])
    ]
    return fb.Decoder(
        fb.DecoderSpec(**sizes),
        embedding=fb.Embedding(fb.EmbeddingSpec(**sizes), head.weight),
        blocks=blocks,
        norm=norm("rms", HIDDEN_SIZE, dtype),
        head=head,
    )


def quantized_decoder():
    """The same model on every call, with weights of every block format."""
    torch.manual_seed(1)
    head = block_linear("q6_k", 256, VOCAB_SIZE, bias=False)
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 256}
    layers = []
    for i, (kind, first, second) in enumerate([("rms", "q4_k", "q8_0"), ("layer", "q5_k", "q4_0")]):
        layer = attention(4, GROUPS[i], 8, index=i, group=i)
        q_size, kv_size = 4 * GROUPS[i].head_dim, GROUPS[i].num_kv_heads * GROUPS[i].head_dim
        layer.qkv = joined(
            block_linear(first, 256, q_size + kv_size), block_linear("q6_k", 256, kv_size)
        )
        layer.out = block_linear("q5_0", q_size, 256)
        up, down = block_linear(first, 256, 576), block_linear(second, 288, 256)
        layers.append(
            fb.Block(
                fb.BlockSpec(),
                attention_norm=norm(kind, 256),
                attention=layer,
                mlp_norm=norm(kind, 256),
                mlp=fb.MLP(fb.MLPSpec(activation="silu", gated=True), up, down),
            )
        )
    return fb.Decoder(
        fb.DecoderSpec(**sizes),
        embedding=fb.Embedding(fb.EmbeddingSpec(**sizes), head.weight, torch.float32),
        blocks=layers,
        norm=norm("rms", 256),
        head=head,
    )


class Contexts:
    """Sequences in shuffled blocks of caches that start as NaN, one layer to a group."""

    def __init__(self, attention, num_seqs):
        self.attention, setup = attention, attention.setup
        shape = (len(setup.cache_groups), num_seqs, setup.limits.max_seq_blocks)
        blocks = np.random.default_rng(0).permutation(np.prod(shape)) + 1
        self.tables = blocks.reshape(shape).astype(np.int32)
        self.caches = [
            attention.allocate(spec, len(blocks) + 1).fill_(torch.nan)
            for spec in setup.cache_groups
        ]
        self.lens = np.zeros(num_seqs, np.int32)

    def advance(self, query_lens, padding=0):
        """A batch of this many more tokens of each sequence, with logits for each one's last."""
        block_size, seqs = self.attention.setup.block_size, np.flatnonzero(query_lens)
        counts = np.array(query_lens)[seqs]
        positions = np.concatenate([self.lens[s] + np.arange(query_lens[s]) for s in seqs])
        self.lens[seqs] += counts
        token_seqs, width = seqs.repeat(counts), -(-int(self.lens.max()) // block_size)
        num_tokens, num_seqs = len(positions) + padding, len(seqs) + padding
        bucket = fb.Shape(num_tokens, num_seqs, int(counts.max()), width, num_seqs * width)
        blocks = self.tables[:, token_seqs, positions // block_size]
        layout = fb.Layout(
            bucket=bucket,
            block_size=block_size,
            query_starts=np.append(0, counts.cumsum()).astype(np.int32),
            seq_lens=self.lens[seqs],
            positions=positions.astype(np.int32),
            slots=(blocks * block_size + positions % block_size).astype(np.int32),
            block_tables=self.tables[:, seqs, :width],
        )

        def tensor(array, *shape):
            return torch.from_numpy(fb.padded(array, *shape).copy())

        return fb.Batch(
            bucket=bucket,
            token_ids=tensor((token_seqs * 31 + positions**2) % VOCAB_SIZE, num_tokens),
            positions=tensor(positions, num_tokens),
            logit_indices=tensor(counts.cumsum() - 1, num_seqs),
            plan={name: tensor(a, *a.shape) for name, a in self.attention.plan(layout).items()},
            caches=self.caches,
            rotary_rows=tensor((positions + 100 * token_seqs) % MAX_LEN, num_tokens),
            embeddings=torch.arange(num_tokens * HIDDEN_SIZE).sin().view(num_tokens, -1),
            is_embedded=tensor(positions % 2, num_tokens),
            attention=self.attention,
        )
