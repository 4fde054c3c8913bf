"""The rules for the ops of pooling models."""

from functools import partial

import torch
from torch import Tensor

from ferrule.backend import (
    Batch,
    ExpertMLP,
    Fields,
    Fusion,
    Norm,
    Pool,
    RaggedAttend,
    RaggedAttentionSpec,
    Rotary,
    Setup,
)

from .chip import Chip, Launcher, power_of_two
from .kernels.attention import AttentionTile
from .kernels.ragged import POOL_MODES, attend_ragged, pool
from .kernels.rotary import RotaryArgs, rotate_and_store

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
        nodes, qkv, norms, rotary, rows = fusion.attention(node, norms_across_heads=True)
        inputs = qkv, rows or fusion.input("positions"), node.inputs[3]
        fusion.fuse("ragged", _Attention(node.op, norms, rotary, setup, launch), nodes, inputs)
    for node in fusion.open(Pool):
        fusion.fuse("pool", partial(pool, launch, node.op.spec.mode), [node])


class _Attention:
    """Heads that need a norm or a rotation pass through a cache, of one token a block."""

    def __init__(
        self,
        op: RaggedAttend,
        norms: tuple[Norm, ...],
        rotary: Rotary | None,
        setup: Setup,
        launch: Launcher,
    ) -> None:
        self._op, self._norms, self._launch = op, norms, launch
        self._cos_sin = rotary.cos_sin if rotary else None
        self._tile = _tile(launch.chip, setup, op.spec)
        num_slots = setup.limits.max_num_tokens
        self._slots = torch.arange(num_slots, dtype=torch.int32, device=setup.device)

    def __call__(self, qkv: Tensor, rotary_rows: Tensor, batch: Batch) -> Tensor:
        spec, launch = self._op.spec, self._launch
        if self._cos_sin is None and not self._norms:
            heads = qkv.view(len(qkv), -1, spec.head_dim)
            query, key, value = heads.split(
                (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads), 1
            )
        else:
            cache = qkv.new_empty(len(qkv), spec.num_kv_heads, 2, 1, spec.head_dim)
            rotary = RotaryArgs(self._cos_sin, rotary_rows, *self._norms)
            query = rotate_and_store(
                launch, qkv[None], spec.num_heads, rotary, self._slots, cache, qkv.dtype
            )
            key, value = cache.squeeze(3).unbind(2)
        return attend_ragged(launch, self._tile, self._op, query, key, value, batch)


def _tile(chip: Chip, setup: Setup, spec: RaggedAttentionSpec) -> AttentionTile:
    """That of paged attention's wide tasks. It is one for all steps, so no batch changes a bit."""
    key_bytes = power_of_two(spec.head_dim) * setup.dtype.itemsize
    if setup.dtype.itemsize > 2:
        return AttentionTile(16, 32 if key_bytes <= 512 else 16, 4, 2)
    if key_bytes <= 256:
        return AttentionTile(64, 64, 4, 3 if chip.is_hopper else 2)
    return AttentionTile(64, 32, 4, 2)
