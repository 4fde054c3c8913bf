"""Graphs that no model has, for the rules of a backend that fuses: ops alone, and in any order."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ferrule.backend import Activation, MLPSpec
from ferrule.backend.ops.pointwise import ACTIVATIONS
from ferrule.models import Loader, Traced

from .small_families import (
    ATTENTION,
    CACHE,
    KV_WIDTH,
    NUM_EXPERTS,
    VOCAB_SIZE,
    WIDTH,
    angles,
    experts,
    norm,
    norm_groups,
    route,
)

Piece = Callable[[Loader, Traced, Traced], Traced]
"""From two values to a third. All are `WIDTH` wide, with a spread near 1."""

_ROTARY, _PARTIAL_ROTARY = angles(), angles(share=0.5)


def _linear(load: Loader, x: Traced, name: str = "linear", width: int = WIDTH) -> Traced:
    return load.linear(x, name, width)


def _shares(load: Loader, name: str = "scored_embedding") -> Traced:
    ids = Traced(load.recording, load.recording.input("token_ids"))
    table = load.matrix(name, VOCAB_SIZE, 16 * NUM_EXPERTS)
    scores = load.linear(load.embed(ids, table), "router", NUM_EXPERTS, role="exact")
    return route(load, scores, "normalised")


def _route_read_twice(load: Loader, x: Traced, y: Traced) -> Traced:
    shares = _shares(load)
    return experts(load.at("first"), x, shares) + experts(load.at("second"), y, shares)


def _gated(load: Loader, x: Traced, y: Traced) -> Traced:
    return x.concat(y).apply(Activation(MLPSpec(activation="silu", gated=True)), width=WIDTH)


def _mlp(load: Loader, x: Traced, y: Traced) -> Traced:
    inner = _linear(load, x, "gate").activate("silu") * _linear(load, x, "up")
    return _linear(load, inner)


def _swap_columns(load: Loader, x: Traced, y: Traced) -> Traced:
    first, second = x.split(WIDTH - 48, 48)
    return second.concat(first)


def _attend(load: Loader, x: Traced, y: Traced) -> Traced:
    key, value = y.split(KV_WIDTH, KV_WIDTH)
    return load.attend(x * 0.5, key, value, ATTENTION)


def _attention(
    load: Loader, x: Traced, y: Traced, prepare: Callable[[Loader, Traced], Traced]
) -> Traced:
    """The values are read again after attention, which may thus not overwrite them."""
    q, k, v = _linear(load, x, "q"), *(_linear(load, x, name, KV_WIDTH) for name in "kv")
    heads = load.attend(prepare(load.at("q"), q * 0.5), prepare(load.at("k"), k), v, ATTENTION)
    return heads + v.concat(v)


def _usual_attention(load: Loader, x: Traced, y: Traced) -> Traced:
    q, k, v = _linear(load, x, "q"), *(_linear(load, x, name, KV_WIDTH) for name in "kv")
    q, k = (norm(load, name, heads, CACHE.head_dim) for name, heads in (("qn", q), ("kn", k)))
    return load.attend(load.rotate(q, _ROTARY), load.rotate(k, _ROTARY), v, ATTENTION)


def _normed_values(load: Loader, x: Traced, y: Traced) -> Traced:
    q, k, v = _linear(load, x, "q"), *(_linear(load, x, name, KV_WIDTH) for name in "kv")
    q, k, v = (
        norm(load, f"{name}n", z, CACHE.head_dim) for name, z in zip("qkv", (q, k, v), strict=True)
    )
    return load.attend(
        load.rotate(q, _PARTIAL_ROTARY), load.rotate(k, _PARTIAL_ROTARY), v, ATTENTION
    )


def _shared_cache(load: Loader, x: Traced, y: Traced) -> Traced:
    key, value = y.split(KV_WIDTH, KV_WIDTH)
    first = load.attend(x * 0.5, key, value, ATTENTION)
    return load.attend(first, key, value, ATTENTION, cache_of=load.index)


def _activate(name: Any, load: Loader, x: Traced, y: Traced) -> Traced:
    return x.activate(name)


OPS: dict[str, Piece] = {
    "linear": lambda load, x, y: _linear(load, x),
    "linear-bias": lambda load, x, y: load.linear(x, "linear", WIDTH, bias=True),
    "rms-norm": lambda load, x, y: norm(load, "norm", x),
    "layer-norm": lambda load, x, y: norm(load, "norm", x, centred=True),
    "head-norm": lambda load, x, y: norm(load, "norm", x, CACHE.head_dim),
    "rotary": lambda load, x, y: load.rotate(x, _PARTIAL_ROTARY),
    **{name.replace("_", "-"): partial(_activate, name) for name in ACTIVATIONS if name != "relu2"},
    "gated": _gated,
    "scale": lambda load, x, y: x * -0.7,
    "shift": lambda load, x, y: x + 0.4,
    "soft-cap": lambda load, x, y: x.soft_cap(1.5),
    "clamp": lambda load, x, y: x.clamp(-0.5, 1),
    "add": lambda load, x, y: x + y,
    "add-to-itself": lambda load, x, y: x + x,
    "mul": lambda load, x, y: x * y.soft_cap(1),
    "mul-by-column": lambda load, x, y: x * _linear(load, y, width=1).activate("sigmoid"),
    "split-concat": _swap_columns,
    "attend": _attend,
    "rotary-then-norm": partial(
        _attention, prepare=lambda load, x: norm(load, "norm", load.rotate(x, _ROTARY), 64)
    ),
    "experts": lambda load, x, y: experts(load, x, _shares(load)),
    "route": _route_read_twice,
}
# What rules most often fuse comes up most often.
_PIECES = [
    *OPS.values(),
    *[OPS[name] for name in ("linear", "rms-norm", "add") for _ in range(7)],
    *[_mlp, _usual_attention, OPS["linear-bias"], OPS["layer-norm"]] * 2,
]
# These come only alone.
OPS |= {
    "relu2": partial(_activate, "relu2"),  # in a chain, its squares would outgrow 16 bits
    "gain": lambda load, x, y: load.gain(x, "gain.weight", WIDTH),
    "gain-of-a-row": lambda load, x, y: load.gain(x, "row_gain", 1),
    "group-norm": lambda load, x, y: norm_groups(load, "norm", x),
    "value-norm": _normed_values,
    "shared-cache": _shared_cache,
}


def _embed(load: Loader, token_ids: Traced, name: str) -> Traced:
    return load.embed(token_ids, load.matrix(f"{name}.embedding", VOCAB_SIZE, WIDTH))


@dataclass(frozen=True)
class Alone:
    """One of `OPS`, whose inputs and output all have other readers, so that no rule can fuse it."""

    name: str

    def __call__(self, load: Loader, token_ids: Traced) -> Traced:
        x, y = _embed(load, token_ids, "x"), _embed(load, token_ids, "y")
        for layer in load.layers("layers", 1):
            output = OPS[self.name](layer, x, y)
            others = _attend(layer, x, y)
        return output.concat(output, x, y, others)

    def __str__(self) -> str:
        return f"{self.name}, alone"


@dataclass(frozen=True)
class RandomGraph:
    """Seeded pieces, each of which reads recent values. The logits are all that none reads."""

    seed: int

    def __call__(self, load: Loader, token_ids: Traced) -> Traced:
        draw = random.Random(self.seed)
        values = [_embed(load, token_ids, "x"), _embed(load, token_ids, "y")]

        def pick() -> Traced:
            return values[-min(1 + int(draw.expovariate(0.6)), len(values))]

        for layer in load.layers("layers", 2):
            pieces = draw.choices(_PIECES, k=11)
            pieces.insert(draw.randrange(len(pieces)), _usual_attention)
            for index, piece in enumerate(pieces):
                values.append(piece(layer.at(str(index)), pick(), pick()))
        read = {value for node in load.recording.nodes for value in node.inputs}
        first, *unread = (x for x in values if x.value not in read)
        return first.concat(*unread) if unread else first

    def __str__(self) -> str:
        return f"the random graph of seed {self.seed}"
