"""The ops that only move values."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..specs import Spec


@dataclass(frozen=True, kw_only=True)
class SplitSpec(Spec):
    """Runs of columns.

    Attributes:
        columns: The start and stop of each output's columns. They need not cover the input.
    """

    columns: tuple[tuple[int, int], ...]


class Split(nn.Module):
    def __init__(self, spec: SplitSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        parts = tuple(x[:, start:stop] for start, stop in self.spec.columns)
        return parts if len(parts) > 1 else parts[0]


class Concat(nn.Module):
    """Its inputs, side by side."""

    spec = Spec()

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)


class SelectRows(nn.Module):
    """The rows of the tokens whose logits are wanted. `x` may be `Batch.adapter_slots` too."""

    spec = Spec()

    def forward(self, x: Tensor, logit_indices: Tensor) -> Tensor:
        return x.index_select(0, logit_indices)


class Overlay(nn.Module):
    """`x`, but with the rows of `embeddings` for the tokens of images."""

    spec = Spec()

    def forward(self, x: Tensor, embeddings: Tensor, is_embedded: Tensor) -> Tensor:
        return torch.where(is_embedded[:, None] != 0, embeddings, x)
