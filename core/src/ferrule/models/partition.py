"""Which layers, heads and tokens of a model one rank holds."""

from dataclasses import replace
from typing import NamedTuple

from ferrule.backend import AttentionSpec, Placement

from .caches import CacheMap
from .family import Family


class Heads(NamedTuple):
    query: range
    kv: range


class Partition:
    def __init__(self, family: Family, placement: Placement) -> None:
        _check(family, placement)
        self.placement = placement
        self.layers = share(len(family.attention), placement.stage, placement.num_stages)
        self.vocabulary = self.share(family.spec.vocab_size)
        self.caches = CacheMap(
            [self.attention(spec).cache for spec in family.attention], self.layers
        )

    def share(self, size: int, unit: int = 1) -> range:
        """This rank's run, in whole units if there is one for every rank."""
        rank, num_ranks = self.placement.tensor_rank, self.placement.tensor_size
        if size % unit or size // unit < num_ranks:
            unit = 1
        return scaled(share(size // unit, rank, num_ranks), unit)

    def heads(self, spec: AttentionSpec) -> Heads:
        """A rank has whole groups of heads or a part of one, so its groups are of one size."""
        rank, num_ranks = self.placement.tensor_rank, self.placement.tensor_size
        num_groups = spec.cache.num_kv_heads
        group_size = spec.num_heads // num_groups
        if num_ranks <= num_groups:
            groups = self.share(num_groups)
            return Heads(scaled(groups, group_size), groups)
        group = rank * num_groups // num_ranks
        peers = share(num_ranks, group, num_groups)
        own, first = share(group_size, peers.index(rank), len(peers)), group * group_size
        return Heads(range(first + own.start, first + own.stop), range(group, group + 1))

    def attention(self, spec: AttentionSpec) -> AttentionSpec:
        query, kv = self.heads(spec)
        return replace(spec, num_heads=len(query), cache=replace(spec.cache, num_kv_heads=len(kv)))


def share(size: int, index: int, count: int) -> range:
    """One of `count` runs that differ by at most one, the first among the longest."""
    return range(-(-size * index // count), -(-size * (index + 1) // count))


def scaled(run: range, unit: int) -> range:
    return range(run.start * unit, run.stop * unit)


def _check(family: Family, placement: Placement) -> None:
    name = family.config.name
    for argument, size, limit, parts in (
        (
            "tensor",
            placement.tensor_size,
            min(a.num_heads for a in family.attention),
            "query heads",
        ),
        ("pipeline", placement.num_stages, len(family.attention), "layers"),
    ):
        if size > limit:
            raise ValueError(
                f"{argument}_parallel_size={size} exceeds the {limit} {parts} of {name!r}; "
                f"use any size from 1 to {limit}"
            )
