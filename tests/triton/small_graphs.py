"""Small graphs made by hand, and one step through them. `MODELS` has a graph for each rule."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

from ferrule import backend as core
from ferrule.backend.graph.editor import Editor
from ferrule.models.passes.select import select_rows
from ferrule.models.recording import Recording
from ferrule.models.traced import Traced
from tests.triton.matrices import copied, random_weight

CACHE = core.CacheSpec(num_kv_heads=2, head_dim=24)
HIDDEN, VOCAB, NUM_TOKENS = 96, 50, 4


class Halving:
    """It stands for a sum over ranks. Adding anything before it or twice would show."""

    def all_reduce(self, x):
        return x.div_(2)


class Builder:
    """It makes the same model in any `dtype`, with values that `stored_as` holds exactly.

    Attributes:
        format, bias, rank: Of the matmuls and norms that follow. A rank brings LoRA.
    """

    format, bias, rank = "dense", False, 0

    def __init__(self, device, dtype, stored_as):
        self.device, self.dtype, self.stored_as = device, dtype, stored_as
        self.recording, self.caches = Recording("small"), []
        self.generator = torch.Generator().manual_seed(0)

    def graph(self, output, name="logits"):
        state = {f"cache.{index}": value for index, value in enumerate(self.caches)}
        nodes, inputs = self.recording.nodes, self.recording.inputs
        self.input("batch")
        editor = Editor(core.Graph(nodes, inputs=inputs, state=state, outputs={name: output.value}))
        editor.drop_unread()
        select_rows(editor, early=True)
        return editor.graph()

    def input(self, name, width=0):
        return Traced(self.recording, self.recording.input(name, width))

    def tensor(self, *shape, dtype=None):
        values = torch.randn(shape, generator=self.generator).to(self.stored_as)
        return values.to(self.device, dtype or self.dtype)

    def weight(self, num_rows, width, format=None):
        format = format or self.format
        made = random_weight(format, num_rows, width, self.stored_as, self.generator)
        is_dense = format == "dense"
        return copied(core.Weight(made.data.to(self.dtype)) if is_dense else made, self.device)

    def embed(self, ids="token_ids", weight=None, width=HIDDEN, **fields):
        spec = core.EmbeddingSpec(vocab_size=VOCAB, hidden_size=width, **{"scale": 8.0} | fields)
        op, ids = (
            core.Embedding(spec, weight or self.weight(VOCAB, width), self.dtype),
            self.input(ids),
        )
        y = ids.apply(op, width=width)
        return self._adapted(y, ids, VOCAB, (width,), first_id=spec.first_id or 0)

    def linear(self, x, *widths, padding=(0, 0), weight=None):
        """Of parts side by side, as the core joins them."""
        size = sum(widths)
        spec = core.LinearSpec(in_features=x.width, out_features=size, input_padding=padding)
        weight = weight or self.weight(size, x.width + sum(padding))
        op = core.Linear(spec, weight, self.tensor(size) if self.bias else None)
        return self._adapted(x.apply(op, width=size), x, x.width, widths)

    def norm(self, x, size=None, num_groups=1):
        size = size or x.width
        kind, count = "layer" if self.bias else "rms", num_groups * size
        spec = core.NormSpec(kind=kind, size=size, eps=1e-3, num_groups=num_groups)
        gain = 1 + self.tensor(count, dtype=torch.float32) / 4
        return x.apply(core.Norm(spec, gain, self.tensor(count) if self.bias else None))

    def qkv(self, x):
        return self.linear(x, 96, 48, 48).split(96, 48, 48)

    def rotate(self, x, rows="positions"):
        return x.apply(self._rotary, self.input(rows))

    def attend(self, query, key, value):
        self.caches.append(cache := core.Value())
        op = core.Attend(core.AttentionSpec(num_heads=4, scale=0.2, cache=CACHE))
        return query.apply(op, key, value, cache, self.input("batch"))

    def attention(self, x, prepare=lambda heads: heads, rows="positions", **output):
        *heads, value = self.qkv(x)
        query, key = (self.rotate(prepare(each), rows) for each in heads)
        return self.linear(self.attend(query, key, value), HIDDEN, **output)

    def gated(self, x):
        op = core.Activation(core.MLPSpec(activation="silu", gated=True))
        return x.apply(op, width=x.width // 2)

    def mlp(self, x, **up):
        return self.linear(self.gated(self.linear(x, 32, 32, **up)), HIDDEN)

    def shares(self, x):
        """The bias settles the picks, so that no rounding can change them."""
        spec = core.LinearSpec(in_features=x.width, out_features=3)
        bias = torch.tensor([1, -16, 0], dtype=self.dtype, device=self.device)
        scores = x.apply(core.Linear(spec, self.weight(3, x.width, "dense"), bias), width=3)
        return scores.apply(core.Route(core.RouteSpec(num_active=2, routing="softmax")))

    def experts(self, x, shares=None):
        shares = self.shares(x) if shares is None else shares
        count = shares.width
        sizes = {"num_experts": count, "num_active": 2, "hidden_size": HIDDEN, "inner_size": 32}
        spec = core.ExpertMLPSpec(activation="silu", **sizes)
        op = core.ExpertMLP(spec, self.weight(count * 64, HIDDEN), self.weight(count * HIDDEN, 32))
        return x.apply(op, shares)

    def reduce(self, x):
        return x.apply(core.AllReduce(core.AllReduceSpec(num_ranks=2), Halving()))

    def opaque(self, x, module=None):
        """By default it returns its very input, which is the hardest on what works in place."""
        spec = core.OpaqueSpec(name="Strange", reason="it is strange")
        return x.apply(core.Opaque(spec, module or nn.Identity()))

    def head(self, x, **options):
        return self.graph(self.linear(x, VOCAB, **options))

    def _adapted(self, y, x, depth, widths, first_id=None):
        if not (rank := self.rank):
            return y
        sizes = {"in_features": depth, "out_features": y.width, "first_id": first_id}
        spec = core.AdaptSpec(widths=widths, num_slots=3, rank=rank, **sizes)
        down, up = self.tensor(3, len(widths), rank, depth), self.tensor(3, y.width, rank)
        return y.apply(core.Adapt(spec, down / 8, up / 8), x, self.input("adapter_slots"))

    @cached_property
    def _rotary(self):
        angles = self.tensor(8, 8, dtype=torch.float32)
        cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
        return core.Rotary(core.RotarySpec(head_dim=24, dim=16), cos_sin)


def step(graph, attention):
    """One prompt, with the logits of three of its tokens."""
    setup, positions = attention.setup, np.arange(NUM_TOKENS, dtype=np.int32)
    layout = core.Layout(
        bucket=core.Shape(NUM_TOKENS, 3, NUM_TOKENS, 1, 3),
        block_size=setup.block_size,
        query_starts=np.array([0, NUM_TOKENS], np.int32),
        seq_lens=np.array([NUM_TOKENS], np.int32),
        positions=positions,
        slots=positions[None] + setup.block_size,
        block_tables=np.ones((1, 1, 1), np.int32),
    )

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=setup.device)

    rows = torch.arange(NUM_TOKENS * HIDDEN).sin().bfloat16().view(NUM_TOKENS, -1).to(setup.dtype)
    batch = core.Batch(
        bucket=layout.bucket,
        token_ids=ints([9, 3, 49, 20]),
        positions=ints(positions),
        logit_indices=ints([2, 1, 3]),
        rotary_rows=ints([7, 4, 5, 0]),
        embeddings=rows.to(setup.device, copy=True),
        is_embedded=ints([0, 1, 0, 0]),
        adapter_slots=ints([0, 1, 2, -1]),
        plan={name: ints(array) for name, array in attention.plan(layout).items()},
        caches=[attention.allocate(CACHE, 2) for _ in graph.state],
        attention=attention,
    )
    (output,) = graph(batch).values()
    assert output.is_meta or torch.equal(batch.embeddings.cpu(), rows)
    return output.float()


MODELS = {}


def model(kernels):
    """`kernels` is what it must be lowered to, in order. "?" is an op left to PyTorch.

    The copies after the last attention pick the rows whose logits are wanted.
    """
    return lambda build: MODELS.update({build.__name__: (build, kernels.split())})


def usual_layer(m, x, feed_forward=None, **attention):
    x = x + m.attention(m.norm(x), **attention)
    return x + (feed_forward or m.mlp)(m.norm(x))


@model(
    "embed copy norm matmul attention copy copy matmul add+norm matmul matmul add+norm matmul "
    "pointwise"
)
def norms_around_branches_and_images(m):
    x = m.embed().apply(core.Overlay(), m.input("embeddings", HIDDEN), m.input("is_embedded"))
    x = x + m.norm(m.attention(m.norm(x), lambda heads: m.norm(heads, 24)))
    x = x + m.norm(m.mlp(m.norm(x)))
    return m.graph(m.linear(m.norm(x), VOCAB).soft_cap(1.5))


@model(
    "embed matmul embed add matmul attention copy copy matmul+add+norm matmul matmul+add+norm "
    "matmul matmul"
)
def post_norm_with_learned_positions(m):
    m.bias, table = True, m.weight(VOCAB, 32)
    x = m.linear(m.embed(weight=table, width=32), HIDDEN) + m.embed("positions")
    x = m.norm(x + m.linear(m.attend(*m.qkv(x)), HIDDEN))
    x = m.norm(x + m.linear(m.linear(x, 32).activate("relu"), HIDDEN))
    return m.head(m.linear(x, 32), weight=table)


@model("embed norm matmul attention copy copy matmul+add+norm experts add+norm matmul")
def experts_and_long_rotary(m):
    m.bias = True
    x = usual_layer(m, m.embed(), m.experts, prepare=lambda x: m.norm(x, 24), rows="rotary_rows")
    return m.head(m.norm(x))


@model("norm matmul attention matmul add+norm matmul matmul add")
def parallel_branches_with_two_norms(m):
    x = m.input("embeddings", HIDDEN)
    y = x + m.norm(m.attention(m.norm(x)))
    return m.graph(y + m.norm(m.mlp(m.norm(x))), "hidden")


@model(
    "embed norm matmul attention matmul matmul matmul+add+norm matmul attention matmul matmul "
    "matmul+add"
)
def parallel_branches_with_one_norm(m):
    x = m.embed()
    y = m.norm(x)
    x = m.attention(y) + m.mlp(y) + x
    y = m.norm(x)
    return m.graph(x + m.attention(y) + m.mlp(y), "hidden")


@model(
    "embed all_reduce norm matmul attention copy copy matmul all_reduce add+norm matmul "
    "matmul all_reduce add+norm matmul"
)
def a_shard_in_blocks(m):
    m.format = "q8_0"
    table = m.weight(VOCAB, HIDDEN)
    x = m.reduce(m.embed(weight=table, first_id=8))
    x = x + m.reduce(m.attention(m.norm(x), padding=(13, 19)))
    return m.head(m.norm(x + m.reduce(m.mlp(m.norm(x)))), weight=table)


@model("matmul attention matmul all_reduce add+norm experts all_reduce add+norm")
def a_middle_stage(m):
    x = m.input("embeddings", HIDDEN)
    x = m.norm(x + m.reduce(m.attention(x, padding=(8, 8))))
    return m.graph(m.norm(x + m.reduce(m.experts(x))), "hidden")


@model(
    "embed adapt norm matmul attention copy copy copy matmul+add+norm matmul matmul+add+norm matmul"
)
def adapters_on_blocks(m):
    m.format, m.rank = "q8_0", 24
    return m.head(m.norm(usual_layer(m, m.embed(first_id=8), padding=(16, 16))))


@model("embed adapt norm matmul attention copy copy copy matmul+add+norm experts add+norm matmul")
def adapters_beside_experts(m):
    m.bias, m.rank = True, 8
    return m.head(m.norm(usual_layer(m, m.embed(), m.experts)))


@model(
    "embed pointwise norm matmul attention copy copy matmul add+norm matmul matmul add+norm "
    "matmul pointwise"
)
def scaled_branches(m):
    x = m.embed() * 1.5
    x = x + m.attention(m.norm(x)) * 0.22
    x = x + m.norm(m.mlp(m.norm(x))) * 0.7
    return m.graph(m.linear(m.norm(x), VOCAB) / 8)


@model("embed matmul attention copy copy matmul add matmul matmul add+norm matmul")
def norms_across_heads(m):
    x = m.embed()
    x = x + m.norm(m.attention(x, m.norm))
    return m.head(m.norm(x + m.norm(m.mlp(x))))


@model(
    "embed norm matmul attention copy copy matmul+add+norm experts matmul matmul matmul "
    "add+norm matmul"
)
def a_gated_mlp_beside_experts(m):
    def feed_forward(x):
        return m.experts(x) + m.mlp(x) * m.linear(x, 1).activate("sigmoid")

    return m.head(m.norm(usual_layer(m, m.embed(), feed_forward)))


@model("embed copy norm matmul route pointwise experts add matmul")
def scaled_shares(m):
    x = m.embed()
    y = m.norm(x)
    return m.head(x + m.experts(y, m.shares(y) * 2.5))


@model("embed norm experts add")
def experts_in_groups(m):
    """The bias settles the picks."""
    groups = {"has_bias": True, "num_groups": 2, "num_active_groups": 1}
    spec = core.RouteSpec(num_active=2, routing="normalised_sigmoid", **groups)
    route = core.Route(spec, torch.tensor([6.0, -6, 3, 3], device=m.device))
    x = m.embed()
    y = m.norm(x)
    return m.graph(x + m.experts(y, m.linear(y, 4).apply(route)), "hidden")


@model(
    "embed norm matmul view rotary rotary pointwise pointwise copy attention pointwise matmul+add"
)
def a_sigmoid_gate_on_attention(m):
    x = m.embed()
    query, gate, key, value = m.linear(m.norm(x), 96, 96, 48, 48).split(96, 96, 48, 48)
    heads = m.attend(m.rotate(query), m.rotate(key).clamp(-1, 1), value)
    return m.graph(x + m.linear(heads * gate.activate("sigmoid"), HIDDEN), "hidden")


@model("embed matmul view group_norm group_norm group_norm")
def norms_in_groups_and_after_gates(m):
    """The second has no gate, and the third's runs share their weights."""
    x, first, second = m.linear(m.embed(), 96, 96, 96).split(96, 96, 96)
    x = m.norm(x * first.activate("silu"), 24, num_groups=4)
    m.bias = True
    x = m.norm(x, 48, num_groups=2)
    return m.graph(m.norm(second.activate("sigmoid") * x, 12), "hidden")


@model("embed matmul view group_norm group_norm")
def norms_before_gates(m):
    """Of 35 heads, which are more than a program takes, and of whole rows."""
    x, first, second = m.linear(m.embed(), 840, 840, 840).split(840, 840, 840)
    x = m.norm(x, 24) * first.activate("silu")
    m.bias = True
    return m.graph(second.activate("sigmoid") * m.norm(x), "hidden")


@model("embed matmul matmul matmul matmul+add+norm add add+norm matmul matmul add matmul+add copy")
def values_read_twice(m):
    x = m.embed()
    y, late = m.linear(x, HIDDEN), m.linear(x, HIDDEN)
    x = m.norm(x + m.mlp(x))  # the sum would overwrite what the last matmul reads
    x = m.norm(m.norm(y + y) + x + y)
    return m.graph((x + x + m.mlp(x)).concat(m.linear(y, HIDDEN) + late), "hidden")


@model("embed norm matmul matmul+add+norm matmul matmul+add")
def a_gated_weight_used_twice(m):
    m.bias, weight, x = True, m.weight(64, HIDDEN), m.embed()
    x = x + m.mlp(m.norm(x), weight=weight)
    return m.graph(x + m.mlp(m.norm(x), weight=weight), "hidden")


@model(
    "embed norm matmul view rotary ? rotary copy attention ? matmul+add+norm matmul ? "
    "pointwise matmul matmul route ? experts add"
)
def opaque_ops_everywhere(m):
    x = m.embed()
    query, key, value = m.qkv(m.norm(x))
    heads = m.attend(m.opaque(m.rotate(query), nn.Softsign()), m.rotate(key), value)
    y = m.opaque(x) + m.linear(heads, HIDDEN)
    x = x + m.linear(m.gated(m.opaque(m.linear(m.norm(y), 64))), HIDDEN)
    return m.graph(x + m.experts(y, m.opaque(m.shares(y))), "hidden")
