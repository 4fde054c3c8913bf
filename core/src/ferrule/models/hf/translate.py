"""From a trace to ops.

It works back from what is wanted, a list of ids at a time. A matmul is asked only for the rows that
are wanted, in the order wanted, so a fused or interleaved matrix needs no op to sort it out.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, Opaque, OpaqueSpec, Weight
from ferrule.weights.stored import Matrix

from ..families.mixture import take_experts
from ..loader import Loader
from ..traced import Traced
from ..unloaded import Deferred, Role, UnloadedNorm, UnloadedRoute
from ..weight_loader import WeightLoader
from .recognize import Activate, Normalize
from .replay import Replay, Replayed
from .rotation import Heads, Rotations
from .routing import find_route
from .sketch import Experts, Lookup, Matmul
from .survey import Survey
from .trace import (
    Call,
    Depends,
    Elements,
    Ids,
    Input,
    Result,
    Stored,
    Trace,
    Untraceable,
    aten,
    number,
)

_SHORTEST_RUN = 4  # on average; channels in shorter ones are gathered by PyTorch

# By ATen's op and the values of its keywords.
_POINTWISE: dict[tuple[Any, ...], Callable[..., Traced]] = {
    (aten.add.Tensor,): operator.add,
    (aten.sub.Tensor,): operator.sub,
    (aten.mul.Tensor,): operator.mul,
    (aten.clamp.default,): Traced.clamp,
    (aten.silu.default,): lambda x: x.activate("silu"),
    (aten.relu.default,): lambda x: x.activate("relu"),
    (aten.sigmoid.default,): lambda x: x.activate("sigmoid"),
    (aten.gelu.default,): lambda x: x.activate("gelu"),
    (aten.gelu.default, "tanh"): lambda x: x.activate("gelu_tanh"),
}


def translate(trace: Trace, survey: Survey, load: Loader) -> Traced:
    """The logits."""
    translator = _Translator(trace, survey, load)
    for given in trace.layer_inputs:
        translator.take(given.ids)
    for layer in load.layers("", len(trace.layer_outputs)):
        translator.take(trace.layer_outputs[layer.index].ids)
    return translator.take(trace.logits.ids)


class _Translator:
    def __init__(self, trace: Trace, survey: Survey, load: Loader) -> None:
        self._trace, self._survey, self._load = trace, survey, load
        self._rotations = Rotations(trace, survey.max_positions)
        self._made: dict[bytes, Traced] = {}
        self._routers: set[str] = set()

    def take(self, ids: Ids) -> Traced:
        """A value with these elements as its columns."""
        if (key := ids.tobytes()) not in self._made:
            self._made[key] = self._make(ids.ravel())
        return self._made[key]

    def _make(self, ids: Ids) -> Traced:
        sources = list(self._trace.sources(ids))
        (result, _, columns), *others = sources
        is_plain = not others and len(np.unique(columns)) == len(columns)
        if is_plain and not self._is_made(result):
            if (x := self._compute(result, columns)) is not None:
                return x
            if np.array_equal(ids, result.ids):
                return self._opaque(ids)

        pieces, order, width = [], np.empty_like(ids), 0
        for result, places, columns in sources:
            _, first_uses = np.unique(columns, return_index=True)
            is_whole = is_plain or self._is_made(result)
            held = np.arange(result.size) if is_whole else columns[np.sort(first_uses)]
            order[places] = width + (by_size := held.argsort())[held[by_size].searchsorted(columns)]
            pieces.append(result.start + held)
            width += len(held)
        if np.count_nonzero(np.diff(order) != 1) * _SHORTEST_RUN > len(ids):
            return self._opaque(ids)
        return _gathered([self.take(piece) for piece in pieces], order)

    def _is_made(self, result: Result) -> bool:
        return result.ids.tobytes() in self._made

    def _compute(self, result: Result, columns: Ids) -> Traced | None:
        """Those columns by an op of the graph, if one gives just them."""
        op, args = result.call.op, result.call.args
        if matmul := self._as_matmul(result):
            return self._matmul(*matmul, columns)
        if isinstance(op, Normalize):
            return self._norm(op, args[0].ids.ravel(), columns)
        if isinstance(op, Activate):
            return self.take(args[0].ids.ravel()[columns]).activate(op.name)
        if result.call.is_aten:
            return self._pointwise(result, columns)
        if not np.array_equal(columns, np.arange(result.size)):
            return None
        if isinstance(op, Lookup):
            return self._embed(op, args[0])
        if isinstance(op, AttentionSpec):
            return self._attend(op, *(x.ids[0, :, 0] for x in args))
        return self._experts(op, *args) if isinstance(op, Experts) else None

    def _pointwise(self, result: Result, columns: Ids) -> Traced | None:
        call = result.call
        if not result.dtype.is_floating_point or not all(
            x.dtype.is_floating_point and Depends.ACTIVATIONS in self._trace.depends(x)
            for x in call.operands
        ):
            return None
        if result.as_scaling() or call.op is aten.tanh.default:
            return self._scaled(result.start + columns)

        def operand(x: Any) -> Any:
            if not isinstance(x, Elements):
                return number(x)
            ids = result.operand(x, columns)
            is_one_factor = call.op is aten.mul.Tensor and (ids == ids[0]).all()
            return self.take(ids[:1] if is_one_factor else ids)

        rule = _POINTWISE.get((call.op, *call.kwargs.values()))
        if call.op is aten.pow.Tensor_Scalar and call.args[1] == 2:
            return operand(call.args[0]) * operand(call.args[0])
        if not rule or any(isinstance(x, Tensor) and number(x) is None for x in call.args):
            return None
        x = rule(*map(operand, call.args))
        return x if x.width == len(columns) else None

    def _scaled(self, ids: Ids) -> Traced:
        """A factor goes into the embedding or the soft cap that it follows, if there is one."""
        ids, factor = self._unscaled(ids)
        source = self._trace.sole_source(ids)
        if not source or self._is_made(result := source.result):
            return self.take(ids) * factor
        op, args = result.call.op, result.call.args
        if op is aten.tanh.default:
            ids, inner = self._unscaled(result.operand(args[0], source.columns))
            return self.take(ids).soft_cap(round(1 / abs(inner), 9)) * round(factor * inner, 12)
        if isinstance(op, Lookup) and np.array_equal(ids, result.ids):
            return self._embed(op, args[0], factor)
        return self.take(ids) * factor

    def _unscaled(self, ids: Ids) -> tuple[Ids, float]:
        factor = 1.0
        while (source := self._trace.sole_source(ids)) and (scaling := source.result.as_scaling()):
            ids, factor = source.result.operand(scaling[0], source.columns), factor * scaling[1]
        return ids, factor

    def _as_matmul(self, result: Result) -> tuple[Call, str | None] | None:
        """The call of a `Matmul` that it is, and the name of any bias that was then added."""
        call = result.call
        if isinstance(call.op, Matmul):
            return call, None
        if call.op is not aten.add.Tensor or call.kwargs or len(call.operands) != 2:
            return None
        y, bias = (self._trace.whole(x) for x in call.operands)
        if y and bias and isinstance(y.call.op, Matmul) and isinstance(bias.call.op, Stored):
            return (y.call, bias.call.op.name) if bias.shape == (y.size,) else None
        return None

    def _matmul(self, call: Call, bias: str | None, rows: Ids) -> Traced:
        load, use, (source,) = self._load, call.op, call.args
        if source.ids.size != use.width:
            raise Untraceable(f"{call.module} multiplies several rows of one token by {use.name}")
        x, matrix = self.take(source.ids), self._matrix(use)
        embedding, head = self._survey.embedding, self._survey.head
        if use.name == embedding:
            y = load.head(x, head.removesuffix(".weight"), matrix, tied=True, bias=bool(bias))
            return _gathered([y], rows)
        matrix = matrix.with_bias(load.stored(bias, use.num_rows) if bias else None)
        is_exact = use.name in self._routers or use.num_rows == 1
        role: Role = "vocabulary" if use.name == head else "exact" if is_exact else "layer"
        if (np.diff(rows) == 1).all():
            return load.matmul(x, matrix.rows(range(rows[0], rows[-1] + 1)), role=role)
        return load.matmul(x, matrix.take(torch.from_numpy(rows)), role=role)

    def _matrix(self, use: Matmul | Lookup) -> Matrix:
        name, shape = use.name, (use.num_rows, use.width)
        is_transposed = isinstance(use, Matmul) and use.is_transposed
        if name.endswith(".weight"):
            return self._load.matrix(name.removesuffix(".weight"), *shape, transposed=is_transposed)
        stored = self._load.stored(name, *(shape[::-1] if is_transposed else shape))
        return Matrix(name, use.width, Weight(stored.T if is_transposed else stored))

    def _embed(self, use: Lookup, index: Elements, scale: float = 1.0) -> Traced:
        """By token id, or by position plus a constant."""
        replay, table = Replay(self._trace, index), self._matrix(use)
        if [type(x.call.op) for x in replay.inputs] == [Input] and not replay.weights:
            (given,) = replay.inputs
            is_by_token = Depends.TOKEN_IDS in given.depends
            values = torch.arange(use.num_rows if is_by_token else self._survey.max_positions)
            first, *others = (replay(values) - values[:, None]).unique().tolist()
            if not others and index.ids.size == 1 and first >= 0 and not (first and is_by_token):
                rows = table.rows(range(first, use.num_rows))
                return self._load.embed(self._input(given), rows, scale)
        raise Untraceable(f"it looks {use.name} up by other than the token's id or position")

    def _norm(self, norm: Normalize, source: Ids, columns: Ids) -> Traced | None:
        """Channels that are wanted in another order are normalised in that order."""
        size = norm.spec.size
        if len(columns) % size:
            return None
        groups, order = np.divmod(columns.reshape(-1, size), size)
        if (groups != groups[:, :1]).any() or (order != order[0]).any():
            return None
        gain = self._load.stored(norm.gain, size)[order[0]] if norm.gain else torch.ones(size)
        bias = self._load.stored(norm.bias, size)[order[0]] if norm.bias else None
        name = (norm.gain or "norm").removesuffix(".weight")
        op = UnloadedNorm(norm.spec, gain, bias, offset=norm.offset, name=name)
        return op(self._rotated(source[columns].reshape(-1, size)))

    def _rotated(self, ids: Ids) -> Traced:
        """Some models normalise their heads after the rotation."""
        is_turned = Depends.POSITIONS in self._trace.depends(Elements(ids, torch.float32))
        heads = self._rotations.find(ids) if is_turned else None
        if heads and heads.angles and heads.order == tuple(range(ids.shape[1])):
            return self._load.rotate(self.take(heads.ids), heads.angles) * heads.scale
        return self.take(ids)

    def _attend(self, spec: AttentionSpec, query: Ids, key: Ids, value: Ids) -> Traced:
        """Scores do not change if the channels of queries and keys are reordered alike."""
        head_dim, load = spec.cache.head_dim, self._load
        if query.shape[1] != head_dim:
            raise Untraceable("its values are wider than its keys")
        q, k = self._rotations.find(query), self._rotations.find(key)
        if not q or not k or q.order != k.order:
            q, k = (Heads(ids, None, 1.0, ()) for ids in (query, key))
        heads = [self.take(each.ids) for each in (q, k)]
        values = self.take(value[:, np.arange(head_dim) % value.shape[1]])  # any padding will do
        queries, keys = (
            load.rotate(x, each.angles) if each.angles else x
            for x, each in zip(heads, (q, k), strict=True)
        )
        y = load.attend(queries, keys, values, replace(spec, scale=spec.scale * q.scale * k.scale))
        return _gathered([y], np.arange(y.width).reshape(-1, head_dim)[:, : value.shape[1]].ravel())

    def _experts(self, experts: Experts, x: Elements, shares: Elements) -> Traced:
        load, spec = self._load, experts.spec
        routing = Replay(self._trace, shares, lambda each: bool(self._as_matmul(each)))
        routers = [x for x in routing.inputs if x.size == spec.num_experts]
        self._routers |= {matmul[0].op.name for matmul in map(self._as_matmul, routers) if matmul}
        hidden, factor = self.take(x.ids), 1.0
        if len(routers) == len(routing.inputs) == 1 and (found := find_route(routing, spec)):
            route, bias, factor = found
            scores = self.take(routers[0].ids)
            if bias:
                stored = load.stored(name := bias.call.op.name, *bias.shape)
                given = scores.apply(UnloadedRoute(route, stored.flatten()), name=name)
            else:
                given = load.route(scores, route)
        else:
            given = self.take(shares.ids)
        matrices = take_experts(load.at(experts.name), spec)
        return load.experts(hidden, given, spec, matrices, experts.name) * factor

    def _opaque(self, ids: Ids) -> Traced:
        def is_given(result: Result) -> bool:
            return self._is_made(result) or bool(self._as_matmul(result))

        def inputs(replay: Replay) -> list[Traced]:
            return [*map(self._input, replay.inputs)] or [self._load.positions]

        wanted = Elements(ids, torch.float32)
        inputs(Replay(self._trace, wanted, is_given))  # which makes much that need not be replayed
        replay = Replay(self._trace, wanted, is_given)
        stored = {x: self._load.stored(x.call.op.name, *x.shape) for x in replay.weights}
        first, *others = inputs(replay)
        op = Deferred(partial(_load_opaque, replay, stored, self._load.dtype))
        return first.apply(op, *others, width=len(ids))

    def _input(self, result: Result) -> Traced:
        if isinstance(op := result.call.op, Input):
            return Traced(self._load.recording, self._load.recording.input(op.name))
        return self.take(result.ids)


def _gathered(pieces: list[Traced], order: Ids) -> Traced:
    """The columns `order` of the pieces, side by side."""
    ends = np.cumsum([piece.width for piece in pieces])
    owners = ends.searchsorted(order, "right")
    cuts = np.flatnonzero((np.diff(order) != 1) | (np.diff(owners) != 0)) + 1
    runs = [
        (owners[a], range(order[a], order[b - 1] + 1)) for a, b in pairwise((0, *cuts, len(order)))
    ]
    parts: dict[range, Traced] = {}
    for index, piece in enumerate(pieces):
        own = list(dict.fromkeys(run for owner, run in runs if owner == index))
        start = int(ends[index]) - piece.width
        columns = [range(run.start - start, run.stop - start) for run in own]
        parts |= zip(own, piece.columns(*columns), strict=True)
    first, *others = (parts[run] for _, run in runs)
    return first.concat(*others) if others else first


def _load_opaque(
    replay: Replay, stored: dict[Result, Tensor], dtype: torch.dtype, weights: WeightLoader
) -> Opaque:
    held = {key: weights.put("constant", x.clone()) for key, x in replay.constants.items()}
    held |= {
        key: weights.tensor(key.call.op.name, x.flatten(), dtype=torch.float32)
        for key, x in stored.items()
    }
    names = dict.fromkeys(call.op.overloadpacket.__name__ for call in replay.calls)
    module = next((call.module for call in replay.calls), "gather")
    reason = f"no op stands for {', '.join(names) or 'this order of channels'} as used here"
    return Opaque(OpaqueSpec(name=module, reason=reason), Replayed(replay, held, dtype))
