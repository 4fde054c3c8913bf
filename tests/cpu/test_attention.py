from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ferrule.backend import Attend, Attention, CacheSpec, Graph, Value
from ferrule.models import Traced
from ferrule.models.recording import Recording
from tests.cpu import parts

# Query heads, the cache, the rotary size and the block size.
CASES = {
    "tiny heads": (2, CacheSpec(num_kv_heads=2, head_dim=8), 2, 16),
    "odd heads": (5, CacheSpec(num_kv_heads=1, head_dim=13), 0, 16),
    "groups of three": (6, CacheSpec(num_kv_heads=2, head_dim=64), 64, 32),
    "partial rotary": (2, CacheSpec(num_kv_heads=2, head_dim=80), 20, 128),
    "wide heads": (1, CacheSpec(num_kv_heads=1, head_dim=256), 256, 64),
    "one large group": (11, CacheSpec(num_kv_heads=1, head_dim=16, soft_cap=2.0), 16, 16),
    "window": (2, CacheSpec(num_kv_heads=1, head_dim=32, window=19), 32, 16),
    "window of one": (1, CacheSpec(num_kv_heads=1, head_dim=16, window=1), 16, 16),
}
STEPS = [(1, 15, 16, 255), (1, 1, 1, 1), (0, 17, 2, 1), (1, 0, 0, 9)]


class Layer:
    """From queries, keys and values side by side to attention's output, as a graph."""

    def __init__(self, num_heads, cache, rotary_dim):
        self.spec, self.rotary_dim = parts.attention(num_heads, cache), rotary_dim
        self.widths = [n * cache.head_dim for n in (num_heads, *[cache.num_kv_heads] * 2)]

    def qkv(self, batch):
        return torch.randn(len(batch.positions), sum(self.widths))

    def attend(self, qkv, batch, backend=None):
        """As one native kernel, or with no `backend` through `batch.attention`."""
        recording, cache = Recording("attention"), Value()
        whole = Traced(recording, recording.input("embeddings", sum(self.widths)))
        q, k, v = whole.split(*self.widths)
        if self.rotary_dim:
            rotary = parts.rotary(self.spec.cache.head_dim, self.rotary_dim)
            q, k = (x.apply(rotary, recording.input("positions")) for x in (q, k))
        output = q.apply(Attend(self.spec), k, v, cache, recording.input("batch")).value
        ends = {"inputs": recording.inputs, "state": {"cache": cache}, "outputs": {"out": output}}
        graph = Graph(recording.nodes, **ends)
        if backend:
            graph = backend.lower(graph, batch.attention.setup)
            assert [node.kernel for node in graph.nodes] == ["attention"]
        return graph(replace(batch, embeddings=qkv))["out"]


@pytest.mark.parametrize("is_lowered", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_attention_matches_the_reference(backend, case, is_lowered):
    num_heads, cache, rotary_dim, block_size = CASES[case]
    setup = parts.make_setup(block_size=block_size, groups=[cache])
    layer = Layer(num_heads, cache, rotary_dim)
    native, portable = (parts.Contexts(a, 4) for a in (backend.attention(setup), Attention(setup)))
    for query_lens in STEPS:
        batch = portable.advance(query_lens)
        qkv = layer.qkv(batch)
        actual = layer.attend(qkv, native.advance(query_lens), backend if is_lowered else None)
        assert_close(actual, layer.attend(qkv, batch))
    num_written = native.lens.sum() * 2 * cache.num_kv_heads * cache.head_dim
    assert native.caches[0].isfinite().sum() == num_written


@pytest.mark.parametrize("window", [None, 19, 300])
def test_threads_that_divide_a_context_change_no_bit(isa, make_backend, window):
    cache = CacheSpec(num_kv_heads=2, head_dim=24, window=window)
    layer, setup = Layer(6, cache, 8), parts.make_setup(groups=[cache])

    def outputs(backend=None):
        torch.manual_seed(0)
        contexts = parts.Contexts(backend.attention(setup) if backend else Attention(setup), 2)
        batches = map(contexts.advance, [(509, 3), (5, 0), (1, 1), (39, 0), (4, 1), (1, 0)])
        return torch.cat([layer.attend(layer.qkv(batch), batch, backend) for batch in batches])

    alone = outputs(make_backend(1))
    assert_close(alone, outputs())
    for num_threads in (2, 5, 64):
        assert torch.equal(outputs(make_backend(num_threads)), alone)


def test_the_cache_rounds_as_torch_does(backend, dtype):
    cache = CacheSpec(num_kv_heads=1, head_dim=40)
    layer = Layer(2, cache, 0)
    native = parts.Contexts(backend.attention(parts.make_setup(dtype, groups=[cache])), 1)
    batch = parts.Contexts(Attention(parts.make_setup(groups=[cache])), 1).advance([70])
    qkv = layer.qkv(batch)
    qkv[:, -20:] *= 10.0 ** torch.linspace(-9, 0, 20)  # down to float16's subnormals
    rounded = torch.cat((qkv[:, :80], qkv[:, 80:].to(dtype).float()), dim=1)
    actual = layer.attend(qkv, native.advance([70]), backend)
    assert_close(actual, layer.attend(rounded, batch))
    assert torch.equal(actual[0, :40], rounded[0, -40:])  # the first token sees only itself


def test_slots_behind_the_window_are_not_read(backend):
    num_heads, cache, rotary_dim, _ = CASES["window"]
    layer, outputs = Layer(num_heads, cache, rotary_dim), []
    for junk in (0.0, torch.nan):
        torch.manual_seed(0)
        contexts = parts.Contexts(backend.attention(parts.make_setup(groups=[cache])), 1)
        for query_len in (50, 3):
            batch = contexts.advance([query_len])
            output = layer.attend(layer.qkv(batch), batch, backend)
            contexts.caches[0][contexts.tables[0, 0, :2]] = junk
        outputs.append(output)
    assert torch.equal(*outputs)


def test_padding_gives_zeros_and_writes_nothing(backend):
    num_heads, cache, rotary_dim, _ = CASES["tiny heads"]
    layer = Layer(num_heads, cache, rotary_dim)
    contexts = parts.Contexts(backend.attention(parts.make_setup(groups=[cache])), 2)
    batch = contexts.advance([3, 1], padding=5)
    output = layer.attend(layer.qkv(batch), batch, backend)
    assert output[:4].isfinite().all()
    assert not output[4:].any()
    assert contexts.caches[0].isfinite().sum() == 4 * 2 * cache.num_kv_heads * cache.head_dim
