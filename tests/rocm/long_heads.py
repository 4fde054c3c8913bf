"""Heads of over 128 channels, which a Radeon scores in runs and conformance does not have."""

from ferrule.backend import AttentionSpec, CacheSpec, Options
from ferrule.conformance.attention_rig import AttentionRig
from ferrule_rocm.backend import RocmBackend


def assert_attends_rightly(head_dim, dtype):
    """Against dense attention in float64: prompts, a later chunk beside a decode, and decodes."""
    cache = CacheSpec(num_kv_heads=2, head_dim=head_dim, window=21, soft_cap=2.5)
    spec = AttentionSpec(num_heads=4, scale=2 * head_dim**-0.5, cache=cache)
    backend = RocmBackend(Options(enforce_eager=True))
    rig = AttentionRig(backend, [spec], rotary_dim=head_dim, dtype=dtype, num_blocks=8)
    long, short = rig.context(41), rig.context(5)
    for counts in ((33, 3), (7, 1), (1, 1)):
        rig.step(list(zip((long, short), counts, strict=True)))
