"""Indexing in int32, which is all that some chips compute in."""

import torch
from torch import Tensor


def numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, by the operator that every compiler has."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
