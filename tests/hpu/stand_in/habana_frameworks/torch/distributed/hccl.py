"""Importing it registers "hccl", which is gloo here, and keeps collectives from torch.compile."""

import os

import torch
import torch.distributed as dist

from ..utils.internal import is_lazy


def _create(options, _):
    if "HLS_MODULE_ID" not in os.environ:
        raise RuntimeError("the ranks must each name their card")
    if is_lazy() and os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES") not in ("true", "1"):
        raise RuntimeError("an HPU graph can hold only lazy collectives")
    return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size)


dist.Backend.register_backend("hccl", _create, devices=["cpu"], extended_api=True)
if not is_lazy():
    dist.all_reduce = torch.compiler.disable(dist.all_reduce)
    dist.all_gather = torch.compiler.disable(dist.all_gather)
