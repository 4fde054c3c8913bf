"""Which layers, heads and tokens of a model one rank holds."""

from dataclasses import replace
from typing import NamedTuple

from ferrule.backend import AttentionSpec, Placement, ScanSpec

from .caches import CacheMap
from .recording import Recording


class Heads(NamedTuple):
    query: range
    kv: range


class Partition:
    def __init__(self, model: Recording, placement: Placement) -> None:
        _check(model, placement)
        self.placement = placement
        self.layers = share(model.num_layers, placement.stage, placement.num_stages)
        self.vocabulary = self.share(model.vocab_size)
        used = {use.cache for use in model.attention if use.layer in self.layers}
        held = [index for index, cache in enumerate(model.caches) if cache in used]
        own, firsts = (
            [self.attention(spec, rank).cache for spec in model.caches.values()]
            for rank in (placement.tensor_rank, 0)
        )
        self.caches = CacheMap(own, held, firsts)
        self.states = [use.states for use in model.states if use.layer in self.layers]

    def share(self, size: int, unit: int = 1) -> range:
        """This rank's run, in whole units if there is one for every rank."""
        rank, num_ranks = self.placement.tensor_rank, self.placement.tensor_size
        if size % unit or size // unit < num_ranks:
            unit = 1
        return scaled(share(size // unit, rank, num_ranks), unit)

    def heads(self, spec: AttentionSpec | ScanSpec, rank: int | None = None) -> Heads:
        """A rank has whole groups of heads or a part of one, so its groups are of one size."""
        rank = self.placement.tensor_rank if rank is None else rank
        num_ranks = self.placement.tensor_size
        num_groups = spec.num_key_heads if isinstance(spec, ScanSpec) else spec.cache.num_kv_heads
        group_size = spec.num_heads // num_groups
        if num_ranks <= num_groups:
            groups = share(num_groups, rank, num_ranks)
            return Heads(scaled(groups, group_size), groups)
        group = rank * num_groups // num_ranks
        peers = share(num_ranks, group, num_groups)
        own, first = share(group_size, peers.index(rank), len(peers)), group * group_size
        return Heads(range(first + own.start, first + own.stop), range(group, group + 1))

    def attention(self, spec: AttentionSpec, rank: int | None = None) -> AttentionSpec:
        query, kv = self.heads(spec, rank)
        return replace(spec, num_heads=len(query), cache=replace(spec.cache, num_kv_heads=len(kv)))


def share(size: int, index: int, count: int) -> range:
    """One of `count` runs that differ by at most one, the first among the longest."""
    return range(-(-size * index // count), -(-size * (index + 1) // count))


def scaled(run: range, unit: int) -> range:
    return range(run.start * unit, run.stop * unit)


def _check(model: Recording, placement: Placement) -> None:
    if model.states and not model.attention:
        raise ValueError(f"{model.name!r} has no attention layer, and a model needs at least one")
    name, num_heads = model.name, min(use.spec.num_heads for use in model.attention)
    for argument, size, limit, parts in (
        ("tensor", placement.tensor_size, num_heads, "query heads"),
        ("pipeline", placement.num_stages, model.num_layers, "layers"),
    ):
        if size > limit:
            raise ValueError(
                f"{argument}_parallel_size={size} exceeds the {limit} {parts} of {name!r}; "
                f"use any size from 1 to {limit}"
            )
