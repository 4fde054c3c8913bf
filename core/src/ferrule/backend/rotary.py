"""Turning queries and keys, in portable PyTorch."""

import torch
from torch import Tensor


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """[num_tokens, num_heads, head_dim], by [num_tokens, rotary.dim]."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    a, b, rest = heads.float().split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1).to(heads.dtype)
