"""Finding a rotary embedding in a trace, whichever channels it pairs and however it is written."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import RotarySpec

from .replay import Replay, sample_positions
from .trace import Depends, Elements, Ids, Result, Trace, aten

Floats = NDArray[np.float32]


class _Term(NamedTuple):
    """For each of some elements, the id of another (or -1), and its factor at each position."""

    ids: Ids
    factors: Floats


class _NotLinear(Exception):
    pass


class Expansion:
    """Writes elements as sums of earlier ones, times factors that depend only on the position."""

    def __init__(self, trace: Trace, positions: Tensor) -> None:
        self.trace, self._positions = trace, positions
        self._table = cache(self._replay)

    def terms(self, ids: Ids) -> list[_Term]:
        terms: list[_Term] = []
        for result, places, columns in self.trace.sources(ids):
            for index, own in enumerate(self._expand(result, columns)):
                if index == len(terms):
                    zeros = np.zeros((len(self._positions), ids.size), np.float32)
                    terms.append(_Term(np.full(ids.size, -1), zeros))
                terms[index].ids[places], terms[index].factors[:, places] = own
        return terms

    def _expand(self, result: Result, columns: Ids) -> list[_Term]:
        def scaled(x: Elements, factor: float | Floats) -> list[_Term]:
            terms = self.terms(result.operand(x, columns))
            return [_Term(ids, factors * factor) for ids, factors in terms]

        op, args = result.call.op, result.call.args
        if scaling := result.as_scaling():
            return scaled(*scaling)
        if Depends.POSITIONS not in result.depends:
            return [_Term(columns + result.start, np.ones((1, 1), np.float32))]
        if len(result.call.operands) == 2 and not result.call.kwargs:
            if op in (aten.add.Tensor, aten.sub.Tensor):
                return scaled(args[0], 1) + scaled(args[1], 1 if op is aten.add.Tensor else -1)
            for x, factor in (args, args[::-1]) if op is aten.mul.Tensor else ():
                if self.trace.depends(factor) == Depends.POSITIONS:
                    return scaled(x, self._values(result.operand(factor, columns)))
        raise _NotLinear

    def _values(self, ids: Ids) -> Floats:
        values = np.empty((len(self._positions), ids.size), np.float32)
        for result, places, columns in self.trace.sources(ids):
            values[:, places] = self._table(result)[:, columns]
        return values

    def _replay(self, result: Result) -> Floats:
        return Replay(self.trace, Elements(result.ids, torch.float32))(self._positions).numpy()


@dataclass(frozen=True, eq=False)
class TracedAngles:
    """The model's own cosines and sines.

    Attributes:
        firsts: The ids of the first of each rotated pair, in one head.
    """

    spec: RotarySpec
    trace: Trace
    firsts: Ids
    scale: float

    def switch_within(self, num_positions: int) -> None:
        return None

    def cos_sin(self, num_positions: int) -> Tensor:
        own, other = _pair(Expansion(self.trace, torch.arange(num_positions)).terms(self.firsts))
        return torch.from_numpy(np.concatenate((own.factors, -other.factors), axis=1) / self.scale)


class Heads(NamedTuple):
    """Queries or keys, as `scale` times a rotation of the elements `ids`.

    Attributes:
        order: The channel of the model's head that each one of the rotation's stands for.
    """

    ids: Ids
    angles: TracedAngles | None
    scale: float
    order: tuple[int, ...]


class Rotations:
    """Finds them in one trace. Those whose angles agree get the same `TracedAngles`."""

    def __init__(self, trace: Trace, max_positions: int) -> None:
        self._samples = Expansion(trace, sample_positions(max_positions))
        self._known: dict[TracedAngles, Floats] = {}

    def find(self, ids: Ids) -> Heads | None:
        """`ids` is [num_heads, head_dim]."""
        try:
            own, other = _pair(self._samples.terms(ids))
        except _NotLinear:
            return None
        sources, partners = (term.ids.reshape(ids.shape) for term in (own, other))
        cos, sin = (term.factors.reshape(-1, *ids.shape) for term in (own, other))
        channels = {source: channel for channel, source in enumerate(sources[0].tolist())}
        paired = np.array([channels.get(partner, -1) for partner in partners[0].tolist()])
        firsts, rest = np.flatnonzero(paired > np.arange(len(paired))), np.flatnonzero(paired < 0)
        seconds = paired[firsts]
        order = np.concatenate((firsts, seconds, rest))
        scale = float(cos[0, 0, rest[0] if len(rest) else 0])
        is_a_rotation = (
            scale > 0
            and np.array_equal(np.sort(order), np.arange(len(paired)))
            and np.array_equal(partners[:, firsts], sources[:, seconds])
            and np.array_equal(partners[:, seconds], sources[:, firsts])
            and (partners[:, rest] < 0).all()
            and all((each == each[:, :1]).all() for each in (cos, sin))
            and np.array_equal(cos[..., firsts], cos[..., seconds])
            and np.array_equal(sin[..., firsts], -sin[..., seconds])
            and (cos[..., rest] == scale).all()
        )
        if not is_a_rotation:
            return None
        spec = RotarySpec(head_dim=len(paired), dim=2 * len(firsts))
        angles = TracedAngles(spec, self._samples.trace, ids[0, firsts], scale)
        samples = np.stack((cos[:, 0, firsts], sin[:, 0, firsts])) / scale
        shared = self._shared(angles, samples) if spec.dim else None
        return Heads(sources[:, order], shared, scale, tuple(order))

    def _shared(self, angles: TracedAngles, samples: Floats) -> TracedAngles:
        for known, its_samples in self._known.items():
            if known.spec == angles.spec and np.allclose(samples, its_samples, 1e-6, 1e-9):
                return known
        self._known[angles] = samples
        return angles


def _pair(terms: list[_Term]) -> tuple[_Term, _Term]:
    """Each element's term that counts at position 0, and its other one."""
    if len(terms) > 2:
        raise _NotLinear
    first, second, *_ = *terms, _Term(np.full_like(terms[0].ids, -1), 0 * terms[0].factors)
    is_first = abs(first.factors[0]) >= abs(second.factors[0])

    def pick(a: _Term, b: _Term) -> _Term:
        return _Term(np.where(is_first, a.ids, b.ids), np.where(is_first, a.factors, b.factors))

    return pick(first, second), pick(second, first)
