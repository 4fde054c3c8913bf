import pytest
import torch
from torch.testing import assert_close

from ferrule.backend import Attention, CacheSpec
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


def qkv_for(layer, batch, dtype):
    return torch.randn(len(batch.positions), layer.qkv.spec.out_features).to(dtype)


@pytest.mark.parametrize("case", CASES)
def test_attention_matches_the_reference(backend, case):
    num_heads, cache, rotary_dim, block_size = CASES[case]
    setup = parts.make_setup(block_size=block_size, groups=[cache])
    layer = parts.attention(num_heads, cache, rotary_dim)
    native, portable = (parts.Contexts(a, 4) for a in (backend.attention(setup), Attention(setup)))
    for query_lens in STEPS:
        batch = portable.advance(query_lens)
        qkv = qkv_for(layer, batch, torch.float32)
        expected = batch.attention.attend(qkv.clone(), layer, batch)
        assert_close(native.attention.attend(qkv, layer, native.advance(query_lens)), expected)
    num_written = native.lens.sum() * 2 * cache.num_kv_heads * cache.head_dim
    assert native.caches[0].isfinite().sum() == num_written


@pytest.mark.parametrize("window", [None, 19, 300])
def test_threads_that_divide_a_context_change_no_bit(isa, make_backend, window):
    cache = CacheSpec(num_kv_heads=2, head_dim=24, window=window)
    layer, setup = parts.attention(6, cache, 8), parts.make_setup(groups=[cache])

    def outputs(attention):
        torch.manual_seed(0)
        contexts = parts.Contexts(attention, 2)
        batches = map(contexts.advance, [(509, 3), (5, 0), (1, 1), (39, 0), (4, 1), (1, 0)])
        return torch.cat(
            [attention.attend(qkv_for(layer, b, torch.float32), layer, b) for b in batches]
        )

    alone = outputs(make_backend(1).attention(setup))
    assert_close(alone, outputs(Attention(setup)))
    for num_threads in (2, 5, 64):
        assert torch.equal(outputs(make_backend(num_threads).attention(setup)), alone)


def test_the_cache_rounds_as_torch_does(backend, dtype):
    cache = CacheSpec(num_kv_heads=1, head_dim=40)
    layer = parts.attention(2, cache, 0)
    native = parts.Contexts(backend.attention(parts.make_setup(dtype, groups=[cache])), 1)
    portable = parts.Contexts(Attention(parts.make_setup(groups=[cache])), 1)
    batch = portable.advance([70])
    qkv = qkv_for(layer, batch, torch.float32)
    qkv[:, -20:] *= 10.0 ** torch.linspace(-9, 0, 20)  # down to float16's subnormals
    rounded = torch.cat((qkv[:, :80], qkv[:, 80:].to(dtype).float()), dim=1)
    expected = batch.attention.attend(rounded, layer, batch)
    actual = native.attention.attend(qkv, layer, native.advance([70]))
    assert_close(actual, expected)
    assert torch.equal(actual[0, :40], rounded[0, -40:])  # the first token sees only itself


def test_slots_behind_the_window_are_not_read(backend):
    num_heads, cache, rotary_dim, _ = CASES["window"]
    layer, outputs = parts.attention(num_heads, cache, rotary_dim), []
    for junk in (0.0, torch.nan):
        torch.manual_seed(0)
        contexts = parts.Contexts(backend.attention(parts.make_setup(groups=[cache])), 1)
        for query_len in (50, 3):
            batch = contexts.advance([query_len])
            output = batch.attention.attend(qkv_for(layer, batch, torch.float32), layer, batch)
            contexts.caches[0][contexts.tables[0, 0, :2]] = junk
        outputs.append(output)
    assert torch.equal(*outputs)


def test_padding_gives_zeros_and_writes_nothing(backend):
    num_heads, cache, rotary_dim, _ = CASES["tiny heads"]
    layer = parts.attention(num_heads, cache, rotary_dim)
    contexts = parts.Contexts(backend.attention(parts.make_setup(groups=[cache])), 2)
    batch = contexts.advance([3, 1], padding=5)
    output = batch.attention.attend(qkv_for(layer, batch, torch.float32), layer, batch)
    assert output[:4].isfinite().all()
    assert not output[4:].any()
    assert contexts.caches[0].isfinite().sum() == 4 * 2 * cache.num_kv_heads * cache.head_dim
