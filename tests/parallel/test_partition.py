"""What each rank holds, worked out with no process."""

from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ferrule.backend import Backend, CacheSpec, Options, Placement
from ferrule.cli.bench.shapes import SHAPES
from ferrule.models.caches import CacheMap
from ferrule.models.config import ModelConfig
from ferrule.models.model import load_model
from ferrule.models.partition import Partition
from ferrule.models.zoo import find_family
from ferrule.weights import mapping
from ferrule.weights.checkpoint import ShapesOnly, open_checkpoint
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.resolve import resolve
from tests.gguf import files


class Planned(Backend):
    device = torch.device("meta")
    features = Backend.features | {"parallel"}


def llama(**fields):
    return find_family(ModelConfig("a llama", SHAPES["llama-3.1-8b"] | fields))


def weight_bytes(family, **placement):
    options = Options(placement=Placement(**placement))
    config = WorkerConfig(source=ModelSource("none"), options=options, max_model_len=16)
    backend = Planned(options)
    setup = resolve(config, family, "planned", backend).setup
    graph = load_model(family, ShapesOnly(), backend, setup, collectives=object()).graph
    return sum(buffer.nbytes for buffer in graph.weights.values())


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (12, 12), (28, 4), (8, 1)])
def test_every_size_gives_each_query_head_to_one_rank_with_its_own_keys(num_heads, num_kv_heads):
    family = llama(num_attention_heads=num_heads, num_key_value_heads=num_kv_heads, head_dim=64)
    model = family.outline
    spec = model.attention[0].spec
    for size in range(1, num_heads + 1):
        ranks = [Partition(model, Placement(tensor_rank=r, tensor_size=size)) for r in range(size)]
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
        Partition(llama().outline, Placement(**placement))


@pytest.mark.parametrize(("tensor_size", "num_stages"), [(2, 1), (8, 1), (16, 1), (4, 2)])
def test_a_rank_holds_little_more_than_its_share(tensor_size, num_stages, record_property):
    family = llama()
    sizes = {"tensor_size": tensor_size, "num_stages": num_stages}
    share = weight_bytes(family) / (tensor_size * num_stages)
    ends = [(0, 0), (tensor_size - 1, num_stages - 1)]
    most = max(weight_bytes(family, tensor_rank=r, stage=s, **sizes) for r, s in ends)
    record_property("measured", f"8B at {sizes}: {most:,} bytes, {most / share:.4f} of a share")
    assert 1 <= most / share < 1.15


class Reads(TorchDispatchMode):
    """Counts the bytes that are taken out of mapped files."""

    num_bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        mapped = [
            each for each in tensors if each.untyped_storage().data_ptr() in mapping._mappings
        ]
        if mapped and not operation.is_view and operation is not torch.ops.aten.new_zeros.default:
            is_gather = operation is torch.ops.aten.index.Tensor
            self.num_bytes += sum(each.nbytes for each in ([result] if is_gather else mapped))
        return result


@pytest.mark.parametrize(("tensor_size", "num_stages"), [(4, 1), (1, 2)])
def test_a_rank_reads_little_more_than_its_share_of_a_gguf(tmp_path, tensor_size, num_stages):
    metadata, tensors = files.tiny_llama(width=256)
    tensors |= {name.replace("blk.0", "blk.1"): each for name, each in tensors.items()}
    stored = files.stored_as(tensors, Type.Q8_0)
    path = files.write(tmp_path / "a.gguf", metadata | {"llama.block_count": 2}, stored)
    source, cpu = ModelSource(str(path)), torch.device("cpu")
    family = find_family(ModelConfig.load(source, {}))

    def bytes_read(**placement):
        options = Options(placement=Placement(**placement))
        config = WorkerConfig(source=source, options=options)
        backend = Planned(options)
        backend.device, backend.weight_formats = cpu, {"dense", "q8_0"}
        setup = resolve(config, family, "planned", backend).setup
        checkpoint = open_checkpoint(source, "auto", cpu)
        with Reads() as reads:
            load_model(family, checkpoint, backend, setup, collectives=object())
        return reads.num_bytes

    whole = bytes_read()
    assert 0.95 < whole / path.stat().st_size <= 1
    share = whole / (tensor_size * num_stages)
    assert 1 <= bytes_read(tensor_size=tensor_size, num_stages=num_stages) / share < 1.05


@pytest.mark.parametrize(
    ("pattern", "num_layers", "num_groups", "num_tensors"),
    [("f", 32, 1, 32), ("wf", 26, 2, 13), ("wwwwwf", 26, 7, 4), ("wwwwwf", 48, 6, 8)],
)
def test_layers_share_caches_without_sharing_blocks(pattern, num_layers, num_groups, num_tensors):
    full = CacheSpec(num_kv_heads=2, head_dim=64)
    kinds = {"f": full, "w": replace(full, window=512)}
    layers = [kinds[pattern[index % len(pattern)]] for index in range(num_layers)]
    caches = CacheMap(layers, range(num_layers))
    assert (len(caches.groups), len(caches.tensors)) == (num_groups, num_tensors)
    assert len(set(caches.indices.values())) == num_layers
    assert [caches.groups[index.group] for index in caches.indices.values()] == layers


def test_groups_of_unlike_heads_are_of_about_equal_bytes():
    """Gemma 4 26B: five layers that see all, with half the bytes of the 25 that slide."""
    sliding, full = (
        CacheSpec(num_kv_heads=8, head_dim=256, window=1024),
        CacheSpec(num_kv_heads=2, head_dim=512),
    )
    caches = CacheMap([*[sliding] * 5, full] * 5, range(30))
    assert caches.groups == (*[sliding] * 9, full)
    assert (caches.tensors.count(sliding), caches.tensors.count(full)) == (3, 5)
    assert len(set(caches.indices.values())) == 30
