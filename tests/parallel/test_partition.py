"""What each rank holds, worked out with no process and no weights."""

from dataclasses import replace

import pytest
import torch

from ferrule.backend import Backend, CacheSpec, Options, Placement, Weight
from ferrule.cli.bench.shapes import SHAPES
from ferrule.models.caches import CacheMap
from ferrule.models.config import ModelConfig
from ferrule.models.model import load_model
from ferrule.models.partition import Partition
from ferrule.models.zoo import find_family
from ferrule.weights.source import ModelSource
from ferrule.worker.forecast import _Shapes
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.resolve import resolve


class Planned(Backend):
    device = torch.device("meta")
    features = Backend.features | {"parallel"}


def llama(**fields):
    return find_family(ModelConfig("a llama", SHAPES["llama-3.1-8b"] | fields))


def weight_bytes(family, **placement):
    options = Options(placement=Placement(**placement))
    config = WorkerConfig(source=ModelSource("none"), options=options, max_model_len=16)
    setup = resolve(config, family, "planned", Planned(options)).setup
    decoder = load_model(family, _Shapes(), setup, collectives=object()).decoder
    held = {value for part in decoder.modules() for value in vars(part).values() if is_data(value)}
    return sum(each.data.nbytes for each in held)


def is_data(value):
    return isinstance(value, Weight | torch.Tensor)


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (12, 12), (28, 4), (8, 1)])
def test_every_size_gives_each_query_head_to_one_rank_with_its_own_keys(num_heads, num_kv_heads):
    family = llama(num_attention_heads=num_heads, num_key_value_heads=num_kv_heads, head_dim=64)
    spec = family.attention[0]
    for size in range(1, num_heads + 1):
        ranks = [Partition(family, Placement(tensor_rank=r, tensor_size=size)) for r in range(size)]
        pairs = []
        for rank in ranks:
            query, kv = rank.heads(spec)
            assert query
            pairs += [(head, kv[i * len(kv) // len(query)]) for i, head in enumerate(query)]
            assert len(query) % len(kv) == 0
        assert pairs == [(head, head * num_kv_heads // num_heads) for head in range(num_heads)]
        assert sum(len(rank.vocabulary) for rank in ranks) == family.spec.vocab_size


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"tensor_size": 33}, "tensor_parallel_size=33 exceeds the 32 query heads .* from 1 to 32"),
        ({"num_stages": 33}, "pipeline_parallel_size=33 exceeds the 32 layers"),
    ],
)
def test_too_many_ranks_are_refused_with_the_sizes_that_work(placement, message):
    with pytest.raises(ValueError, match=message):
        Partition(llama(), Placement(**placement))


@pytest.mark.parametrize(("tensor_size", "num_stages"), [(2, 1), (8, 1), (16, 1), (4, 2)])
def test_a_rank_holds_little_more_than_its_share(tensor_size, num_stages, record_property):
    family = llama()
    sizes = {"tensor_size": tensor_size, "num_stages": num_stages}
    share = weight_bytes(family) / (tensor_size * num_stages)
    ends = [(0, 0), (tensor_size - 1, num_stages - 1)]
    most = max(weight_bytes(family, tensor_rank=r, stage=s, **sizes) for r, s in ends)
    record_property("measured", f"8B at {sizes}: {most:,} bytes, {most / share:.4f} of a share")
    assert 1 <= most / share < 1.15


@pytest.mark.parametrize(
    ("pattern", "num_layers", "num_groups", "num_tensors"),
    [("f", 32, 1, 32), ("wf", 26, 2, 13), ("wwwwwf", 26, 7, 4), ("wwwwwf", 48, 6, 8)],
)
def test_layers_share_caches_without_sharing_seats(pattern, num_layers, num_groups, num_tensors):
    full = CacheSpec(num_kv_heads=2, head_dim=64)
    kinds = {"f": full, "w": replace(full, window=512)}
    layers = [kinds[pattern[index % len(pattern)]] for index in range(num_layers)]
    caches = CacheMap(layers, range(num_layers))
    assert (len(caches.groups), len(caches.tensors)) == (num_groups, num_tensors)
    assert len(set(caches.seats.values())) == num_layers
    assert [caches.groups[seat.group] for seat in caches.seats.values()] == layers
