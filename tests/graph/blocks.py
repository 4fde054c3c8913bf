"""Blocks unlike the zoo's. Each is a function of a layer's loader, its input and the embedding."""

import random

from torch import nn

from ferrule.backend import (
    AttentionSpec,
    CacheSpec,
    ExpertMLPSpec,
    NormSpec,
    Opaque,
    OpaqueSpec,
    RouteSpec,
)
from ferrule.models import Family, ModelConfig, ModelSpec, Rotary
from tests.cpu.parts import VOCAB_SIZE

WIDTH, HEAD_DIM, NUM_HEADS, NUM_KV_HEADS = 40, 8, 6, 2
Q_SIZE, KV_SIZE = NUM_HEADS * HEAD_DIM, NUM_KV_HEADS * HEAD_DIM
CONFIG = ModelConfig("unlike", {"max_position_embeddings": 64})
ROTARY = Rotary.from_config(CONFIG, HEAD_DIM)


class Stack(Family):
    """Layers of one block."""

    spec = ModelSpec(vocab_size=VOCAB_SIZE, hidden_size=WIDTH)
    max_positions = 64

    def __init__(self, block, num_layers=3):
        super().__init__(CONFIG)
        self.block, self.num_layers = block, num_layers

    def forward(self, load, token_ids):
        table = load.matrix("embed", VOCAB_SIZE, WIDTH)
        x = embedded = load.embed(token_ids, table, 6.0)
        for layer in load.layers("layers", self.num_layers):
            x = self.block(layer, x, embedded)
        return load.head(norm(load, "norm", x), "head", table, tied=False) / 2


def norm(layer, name, x, size=None, kind="rms"):
    return layer.norm(name, NormSpec(kind=kind, size=size or x.width, eps=1e-2))(x)


def project(layer, x):
    sizes = {"q": Q_SIZE, "k": KV_SIZE, "v": KV_SIZE}
    return [layer.linear(x, name, size, bias=True) for name, size in sizes.items()]


def attend(layer, q, k, v, window=None):
    cache = CacheSpec(num_kv_heads=NUM_KV_HEADS, head_dim=HEAD_DIM, window=window)
    return layer.attend(q, k, v, AttentionSpec(num_heads=NUM_HEADS, scale=0.3, cache=cache))


def heads(layer, q, k, v, window=None):
    return attend(layer, layer.rotate(q, ROTARY), layer.rotate(k, ROTARY), v, window)


def out(layer, x):
    return layer.linear(x, "out", WIDTH, bias=True)


def attention(layer, x, window=None):
    return out(layer, heads(layer, *project(layer, x), window))


def mlp(layer, x):
    inner = layer.linear(x, "gate", 70).activate("silu") * layer.linear(x, "up", 70)
    return layer.linear(inner, "down", WIDTH, bias=True)


def experts(layer, x, scale=1):
    sizes = {"num_experts": 4, "hidden_size": x.width, "inner_size": 50}
    shapes = {"gate": (50, x.width), "up": (50, x.width), "down": (x.width, 50)}
    matrices = [[layer.matrix(f"{n}.{i}", *shapes[n]) for n in shapes] for i in range(4)]
    scores = layer.linear(x, "router", 4, role="exact")
    shares = layer.route(scores, RouteSpec(num_active=2, routing="normalised")) * scale
    spec = ExpertMLPSpec(num_active=2, activation="gelu", **sizes)
    return layer.experts(x, shares, spec, matrices)


def opaque(x):
    return x.apply(Opaque(OpaqueSpec(name="Softmax", reason="it mixes channels"), nn.Softmax(1)))


def pre_norm(layer, x, _):
    x = x + attention(layer, norm(layer, "first", x))
    return x + mlp(layer, norm(layer, "second", x))


def post_norm(layer, x, _):
    x = norm(layer, "first", x + attention(layer, x), kind="layer")
    return norm(layer, "second", x + mlp(layer, x), kind="layer")


def parallel(layer, x, _):
    y = norm(layer, "norm", x)
    return x + (attention(layer, y, window=[None, 9][layer.index % 2]) + mlp(layer, y))


def values_read_twice(layer, x, embedded):
    q, k, _ = project(layer, norm(layer, "first", x))
    y = attend(layer, q, k, k)
    inner = layer.linear(x, "up", Q_SIZE).activate("relu")
    z = out(layer, y + q)
    return (z + z) * 0.5 + layer.linear(inner * inner, "down", WIDTH) * 0.1 + embedded


def an_mlp_beside_experts(layer, x, _):
    x = x + attention(layer, norm(layer, "first", x))
    y = norm(layer, "second", x)
    gate = layer.linear(y, "shared_gate", 1, role="exact").activate("sigmoid")
    return x + (experts(layer, y, scale=2.5) + gate * mlp(layer, y))


def a_sigmoid_gate(layer, x, _):
    y = norm(layer, "norm", x)
    gate = layer.linear(y, "gate", Q_SIZE).activate("sigmoid")
    return x + out(layer, heads(layer, *project(layer, y)) * (1 - gate))


def scaled_branches(layer, x, _):
    x = x + attention(layer, norm(layer, "first", x)) * 0.22
    return x + 0.22 * mlp(layer, norm(layer, "second", x))


def norms_across_heads(layer, x, _):
    q, k, v = project(layer, x)
    y = heads(layer, norm(layer, "q_norm", q), norm(layer, "k_norm", k), v.clamp(-1, 1))
    x = x + norm(layer, "first", out(layer, y))
    return x + norm(layer, "second", mlp(layer, x))


def norms_after_the_rotation(layer, x, _):
    *rotated, v = project(layer, norm(layer, "first", x))
    q, k = (norm(layer, "head", layer.rotate(y, ROTARY), HEAD_DIM) for y in rotated)
    return x + out(layer, norm(layer, "second", attend(layer, q, k, v)))


def fused_matrices(layer, x, _):
    qkv = layer.linear(norm(layer, "first", x), "qkv", Q_SIZE + 2 * KV_SIZE)
    x = x + out(layer, heads(layer, *qkv.split(Q_SIZE, KV_SIZE, KV_SIZE)))
    up, gate = layer.linear(layer.linear(x, "low_rank", 7), "both", 128).split(64, 64)
    return x + layer.linear((up + 1) * gate.soft_cap(2.0), "down", WIDTH)


def one_mixer_a_layer(layer, x, _):
    return x + [mlp, attention, experts][layer.index](layer, norm(layer, "norm", x))


def opaque_ops(layer, x, _):
    q, k, v = project(layer, norm(layer, "first", x))
    x = x + out(layer, heads(layer, opaque(q), k, v))
    return x + layer.linear(opaque(layer.linear(x, "up", 70)), "down", WIDTH)


BLOCKS = [
    *(post_norm, parallel, values_read_twice, an_mlp_beside_experts, a_sigmoid_gate),
    *(scaled_branches, norms_across_heads, norms_after_the_rotation, fused_matrices),
    *(one_mixer_a_layer, opaque_ops),
]


def random_block(seed):
    """Ops in any order, each of values that others may have read. Its layers all differ."""

    def block(layer, x, embedded):
        rng, values = random.Random(f"{seed} {layer.index}"), [embedded, x]

        def pick():
            return values[max(-len(values), -1 - int(rng.expovariate(0.8)))]

        def of_width(width, name):
            fitting = [y for y in values if y.width == width]
            if fitting and rng.random() < 0.5:
                return rng.choice(fitting)
            return part.linear(pick(), f"{name}{width}", width, bias=rng.random() < 0.5)

        def mix(y):
            sizes = {"q": Q_SIZE, "k": KV_SIZE, "v": KV_SIZE}
            qkv = [of_width(size, name) for name, size in sizes.items()]
            return rng.choice([heads, attend])(part, *qkv, rng.choice([None, 9]))

        ops = [
            *[lambda y: part.linear(y, "linear", rng.choice([KV_SIZE, WIDTH, Q_SIZE]))] * 3,
            lambda y: y.activate(rng.choice(["silu", "sigmoid", "gelu"])),
            lambda y: y + of_width(y.width, "term"),
            lambda y: y * of_width(rng.choice([1, y.width]), "factor").activate("sigmoid"),
            lambda y: norm(part, "norm", y, rng.choice([HEAD_DIM, y.width])),
            lambda y: part.rotate(y, ROTARY),
            lambda y: (y * 0.7).clamp(max=1.5),
            lambda y: y.concat(y * -1).split(HEAD_DIM, y.width, y.width - HEAD_DIM)[1],
            lambda y: experts(part, y, rng.choice([1, 0.5])),
            opaque,
            mix,
        ]
        for step in range(8):
            part = layer.at(str(step))
            values.append((mix if step == 4 else rng.choice(ops))(pick()))
        return norm(layer, "norm", x + out(layer, values[-1] + of_width(values[-1].width, "last")))

    return block
