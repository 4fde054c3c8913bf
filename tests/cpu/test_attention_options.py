"""Latents, chunks and sinks, on every instruction set and however threads divide the work."""

from dataclasses import replace

import pytest
import torch

from ferrule.backend import AttentionSpec, CacheSpec, LatentAttentionSpec
from ferrule.conformance.attention_rig import AttentionRig


def latent(num_heads, latent_dim, rotary_dim):
    cache = CacheSpec(num_kv_heads=1, head_dim=latent_dim + rotary_dim, latent_dim=latent_dim)
    return LatentAttentionSpec(num_heads=num_heads, scale=0.2, cache=cache, key_dim=21, value_dim=9)


_CHUNKS = CacheSpec(num_kv_heads=2, head_dim=24, window=300, is_chunked=True)
LAYERS = {
    "odd latent": latent(3, 27, 6),
    "more heads than a task has rows": latent(50, 16, 2),
    "chunks and sinks": AttentionSpec(num_heads=6, scale=0.3, cache=_CHUNKS, has_sinks=True),
}


class Keeping(AttentionRig):
    outputs = ()

    def _output(self, *args):
        self.outputs += (super()._output(*args).clone(),)
        return self.outputs[-1]


def last_rows(backend, layer, counts, dtype="float32"):
    """Of one context, in these chunks. The last three are held to dense attention."""
    rig = Keeping(backend, [layer], rotary_dim=2, dtype=dtype, num_blocks=40)
    rig.caches[0].fill_(torch.nan)
    context = rig.context(sum(counts))
    for index, count in enumerate(counts, 1):
        rig.step([(context, count)], verify=index > len(counts) - 3)
    return torch.cat(rig.outputs)[-100:]


@pytest.mark.parametrize("name", LAYERS)
def test_neither_chunks_nor_threads_change_a_bit(isa, make_backend, name):
    alone = last_rows(make_backend(1), LAYERS[name], (256, 256, 84, 2, 1, 1))
    assert torch.equal(last_rows(make_backend(5), LAYERS[name], (201, 256, 138, 1, 3, 1)), alone)


def test_a_latent_of_the_published_size(backend, dtype):
    rows = last_rows(backend, latent(20, 512, 64), (17, 2, 1), str(dtype).removeprefix("torch."))
    assert rows.isfinite().all()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (latent(2, 1024, 64), "has 1088, and the CPU's kernel takes at most 768"),
        (latent(2, 20, 4), "has 24, and the CPU's kernel needs at least 32"),
        (replace(x := latent(2, 32, 8), cache=replace(x.cache, window=9)), "no window"),
    ],
)
def test_a_latent_that_the_kernel_cannot_take_is_refused(make_backend, layer, message):
    with pytest.raises(ValueError, match=message):
        AttentionRig(make_backend(), [layer])
