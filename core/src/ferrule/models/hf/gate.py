"""Proving that a translated graph gives the logits of a plain forward pass, on sketched weights."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, Norm, Rotary, Route
from ferrule.weights.stored import Matrix

from ..loader import Loader
from ..recording import Recording
from ..traced import Traced
from ..unloaded import (
    Deferred,
    UnloadedEmbedding,
    UnloadedExperts,
    UnloadedLinear,
    UnloadedNorm,
    UnloadedRotary,
    UnloadedRoute,
)
from . import calls
from .check import logit_error, random_texts
from .code import PreTrained
from .sketch import Lookup, Matmul, Sketch, Sketching
from .survey import Survey
from .trace import Untraceable

_TOLERANCE = 1e-4
_NUM_SEEDS = 2  # at a near-tie, rounding alone picks another expert


def check_translation(
    model: PreTrained, sketch: Sketch, survey: Survey, forward: Callable[[Loader], Traced]
) -> None:
    text = random_texts(survey)[0]
    positions = torch.arange(len(text))
    recording = Recording("")
    recording.logits = forward(Loader(recording, sketch, torch.float32, has_windows=True)).value
    for node in recording.nodes:
        node.op = _sketched(node.op, node.name, sketch, len(text))
    attention, caches = SimpleNamespace(attend=_attend), [None] * len(recording.attention)
    batch = SimpleNamespace(token_ids=text, positions=positions, caches=caches, attention=attention)

    calls.use(model, survey.plain_implementation)
    for seed in range(_NUM_SEEDS):
        sketch.seed = seed
        with Sketching(sketch):
            plain = model(input_ids=text[None], use_cache=False).logits[0]
        if (error := logit_error(recording.graph()(batch)["logits"], plain)) <= _TOLERANCE:
            break
    else:
        raise Untraceable(f"its graph's logits are {error:.2%} off those of a plain forward pass")
    ends_far = torch.tensor([[0, 1, 2, survey.max_positions - 1]])
    with Sketching(sketch):
        logits = model(input_ids=text[None, :4], position_ids=ends_far, use_cache=False).logits[0]
    if not logit_error(logits[:3], plain[:3]) <= _TOLERANCE:
        raise Untraceable("a token's logits depend on the longest position in its batch")


def _sketched(op: Any, name: str, sketch: Sketch, num_positions: int) -> Any:
    def compute(kind: type[Matmul | Lookup], matrix: Matrix, x: Tensor) -> Tensor:
        whole, shape, rows, _ = matrix.origin
        if kind is Lookup:
            return sketch.compute(Lookup(whole, *shape), x + rows[0])
        y = sketch.compute(Matmul(whole, *shape), x)
        y = y[:, rows.start : rows.stop] if isinstance(rows, range) else y[:, rows]
        return y if matrix.bias is None else y + matrix.bias

    match op:
        case UnloadedEmbedding(table, _, scale):
            return lambda ids: compute(Lookup, table, ids) * scale
        case UnloadedLinear([matrix]):
            return partial(compute, Matmul, matrix)
        case UnloadedExperts():
            return partial(sketch.mix, name)
        case UnloadedNorm():
            return Norm(op.spec, op.weight + op.offset, op.bias)
        case UnloadedRotary(angles):
            return Rotary(angles.spec, angles.cos_sin(num_positions))
        case UnloadedRoute(spec, bias, scales):
            return Route(spec, bias, scales)
        case Deferred(make):
            return make(SimpleNamespace(put=lambda _, x: x, tensor=lambda _, x, dtype: x))
    return op


def _attend(
    query: Tensor, key: Tensor, value: Tensor, cache: None, spec: AttentionSpec, batch: object
) -> Tensor:
    """Within one sequence, with no cache."""
    heads = spec.cache.num_kv_heads, -1, spec.cache.head_dim
    q, k, v = (x.unflatten(1, heads).movedim(0, 2) for x in (query, key, value))
    scores = q @ k.mT * spec.scale
    if cap := spec.cache.soft_cap:
        scores = cap * torch.tanh(scores / cap)
    is_seen = (
        torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (spec.cache.window or len(query)))
    )
    return (scores.where(is_seen, -torch.inf).softmax(-1) @ v).movedim(2, 0).flatten(1)
