"""The rules for the ops of pooling models."""

from functools import partial

from ferrule.backend import (
    ExpertMLP,
    Fields,
    Fusion,
    Pool,
    RaggedAttend,
    RaggedAttentionSpec,
    Setup,
)

from .chip import Chip, Launcher, power_of_two
from .kernels.attention import AttentionTile
from .kernels.ragged import POOL_MODES, attend_ragged, pool

FIELDS = {
    Pool: Fields(mode=POOL_MODES),
    RaggedAttend: Fields(
        *("num_heads", "num_kv_heads", "scale", "is_causal", "window", "soft_cap", "has_bias"),
        head_dim=range(1, 257),
    ),
}


def fuse_pooling(fusion: Fusion, setup: Setup, launch: Launcher) -> None:
    for node in fusion.open(RaggedAttend):
        if any(fusion.open(ExpertMLP)):  # their kernels find the padding in the cache's plan
            raise ValueError(
                "the GPU kernels do not run a mixture of experts as a pooling model; use another "
                "device"
            )
        tile = _tile(launch.chip, setup, node.op.spec)
        fusion.fuse("ragged", partial(attend_ragged, launch, tile, node.op), [node])
    for node in fusion.open(Pool):
        fusion.fuse("pool", partial(pool, launch, node.op.spec.mode), [node])


def _tile(chip: Chip, setup: Setup, spec: RaggedAttentionSpec) -> AttentionTile:
    """That of paged attention's wide tasks. It is one for all steps, so no batch changes a bit."""
    key_bytes = power_of_two(spec.head_dim) * setup.dtype.itemsize
    if setup.dtype.itemsize > 2:
        return AttentionTile(16, 32 if key_bytes <= 512 else 16, 4, 2)
    if key_bytes <= 256:
        return AttentionTile(64, 64, 4, 3 if chip.is_hopper else 2)
    return AttentionTile(64, 32, 4, 2)
