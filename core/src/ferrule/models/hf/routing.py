"""Finding which `Route` a traced router computes, by the numbers that it gives."""

from itertools import product
from typing import NamedTuple

import torch

from ferrule.backend import ExpertMLPSpec, Route, RouteSpec

from .recognize import agree
from .replay import Replay
from .trace import Result, aten


class Routing(NamedTuple):
    """A `Route` with that weight as its bias, and then a factor on all shares."""

    spec: RouteSpec
    bias: Result | None
    factor: float


def find_route(replay: Replay, experts: ExpertMLPSpec) -> Routing | None:
    """`replay` leads from the scores to the shares."""
    count = experts.num_experts
    if [weight.size for weight in replay.weights] not in ([], [count]):
        return None
    noise = torch.randn(257, count, generator=torch.Generator().manual_seed(0))
    scores, bias = 2 * noise[1:], 0.3 * noise[0]
    given = replay(scores, held=replay.constants | dict.fromkeys(replay.weights, bias))
    weight = next(iter(replay.weights), None)

    picks = [call.args for call in replay.calls if call.op is aten.topk.default]
    groups = [(1, 1), *((x.ids.size, k) for x, k, *_ in picks if k < x.ids.size <= count // 2)]
    routings = "normalised", "softmax", "normalised_sigmoid", "sigmoid"
    for (num_groups, num_active_groups), routing in product(groups, routings):
        spec = RouteSpec(
            num_active=experts.num_active,
            routing=routing,
            num_groups=num_groups,
            num_active_groups=num_active_groups,
            has_bias=bool(weight),
        )
        known = Route(spec, bias if weight else None)(scores)
        factor = round(float(given.sum() / known.sum()), 5)
        if agree(given, factor * known):
            return Routing(spec, weight, factor)
    return None
