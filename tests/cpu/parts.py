"""Random ops and batches, for comparing the native code with the ops' references."""

from typing import NamedTuple

import numpy as np
import torch

from ferrule import backend as fb
from ferrule.models import Traced
from ferrule.models.recording import Recording
from ferrule_cpu.builder import Builder
from ferrule_cpu.rules import select_kernels
from tests.cpu.blocks import weight as block_weight

VOCAB_SIZE, HIDDEN_SIZE, MAX_LEN = 101, 43, 640


def make_setup(dtype=torch.float32, *, block_size=16, groups=(), vocab_size=VOCAB_SIZE):
    return fb.Setup(
        options=fb.Options(),
        buffers=fb.Buffers(torch.device("cpu")),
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


def activation(name, *, gated=False):
    return fb.Activation(fb.MLPSpec(activation=name, gated=gated))


def rotary(head_dim, dim):
    angles = torch.outer(torch.arange(MAX_LEN), 0.7 ** torch.arange(dim // 2))
    cos_sin = torch.cat((angles.cos(), angles.sin()), 1)
    return fb.Rotary(fb.RotarySpec(head_dim=head_dim, dim=dim), cos_sin)


def attention(num_heads, cache, group=0):
    scale = cache.head_dim**-0.5
    return fb.AttentionSpec(num_heads=num_heads, scale=scale, cache=cache, group=group)


def through(x, *ops):
    """Records `ops`, one after another."""
    for op in ops:
        is_gated = isinstance(op, fb.Activation) and op.spec.gated
        x = x.apply(op, width=getattr(op.spec, "out_features", x.width // (1 + is_gated)))
    return x


class Experts(NamedTuple):
    router: fb.Linear
    route: fb.Route
    mlps: fb.ExpertMLP

    def __call__(self, x):
        return x.apply(self.mlps, through(x, self.router, self.route))


def experts(size, inner_size, routing="softmax", *, format=torch.float32, gated=True):
    """Three of five, the same on every call. `format` is a dtype, or the name of a block format."""
    torch.manual_seed(3)

    def weight(*sizes):
        is_dense = isinstance(format, torch.dtype)
        return linear(*sizes, format).weight if is_dense else block_weight(format, *sizes)

    sizes = {"num_experts": 5, "num_active": 3, "hidden_size": size, "inner_size": inner_size}
    spec = fb.ExpertMLPSpec(**sizes, activation="silu" if gated else "relu2", gated=gated)
    up = weight(size, 5 * spec.num_up_parts * inner_size)
    mlps = fb.ExpertMLP(spec, up, weight(inner_size, 5 * size))
    route = fb.Route(fb.RouteSpec(num_active=3, routing=routing, jitter=0.3))
    return Experts(linear(size, 5), route, mlps)


class Function:
    """Some ops from one tensor to another. Calling it runs their references."""

    def __init__(self, width, forward):
        """A `width` of 0 stands for token ids."""
        recording = Recording("a function")
        x = recording.input("embeddings" if width else "token_ids", width)
        recording.logits = forward(Traced(recording, x)).value
        self._graph, self._ends = recording.graph(), ([x], [recording.logits])

    @classmethod
    def of(cls, width, *ops):
        return cls(width, lambda x: through(x, *ops))

    def __call__(self, x):
        return fb.Region(self._graph.nodes, *self._ends)(x)

    def on(self, backend):
        """As one native program, which takes the weights."""
        (source,), (target,) = self._ends
        region = fb.Region(
            select_kernels(self._graph).nodes, [source] * bool(source.width), [target]
        )
        program = Builder(region, backend._packer).program

        def native(x):
            output = torch.empty(len(x), target.width)
            if source.width:
                program.run([x.numpy(), output.numpy()], len(x))
            else:
                program.run([output.numpy()], len(x), token_ids=x.numpy())
            return output

        return native


def lookup(embedding):
    return Function(0, lambda ids: ids.apply(embedding, width=embedding.spec.hidden_size))


def token_ids(seqs, positions):
    return (seqs * 31 + positions**2) % VOCAB_SIZE


class Contexts:
    """Sequences in shuffled blocks of caches that start as NaN, by default one to a group."""

    def __init__(self, attention, num_seqs, caches=None):
        self.attention, setup = attention, attention.setup
        shape = (len(setup.cache_groups), num_seqs, setup.limits.max_seq_blocks)
        blocks = np.random.default_rng(0).permutation(np.prod(shape)) + 1
        self.tables = blocks.reshape(shape).astype(np.int32)
        self.caches = [
            attention.allocate(spec, len(blocks) + 1).fill_(torch.nan)
            for spec in (setup.cache_groups if caches is None else caches)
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
            token_ids=tensor(token_ids(token_seqs, positions), num_tokens),
            positions=tensor(positions, num_tokens),
            logit_indices=tensor(counts.cumsum() - 1, num_seqs),
            plan={name: tensor(a, *a.shape) for name, a in self.attention.plan(layout).items()},
            caches=self.caches,
            rotary_rows=tensor((positions + 100 * token_seqs) % MAX_LEN, num_tokens),
            embeddings=torch.arange(num_tokens * HIDDEN_SIZE).sin().view(num_tokens, -1),
            is_embedded=tensor(positions % 2, num_tokens),
            adapter_slots=tensor((token_seqs + 1) % 3 - 1, num_tokens),
            attention=self.attention,
        )
