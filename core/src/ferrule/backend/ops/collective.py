"""The ops that span the ranks of one pipeline stage."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives import Collectives
from ..specs import Spec


@dataclass(frozen=True, kw_only=True)
class AllReduceSpec(Spec):
    num_ranks: int


class AllReduce(nn.Module):
    """The sum of the ranks' `x`. It may overwrite `x`, which no other op reads."""

    def __init__(self, spec: AllReduceSpec, collectives: Collectives) -> None:
        super().__init__()
        self.spec, self.collectives = spec, collectives

    def forward(self, x: Tensor) -> Tensor:
        return self.collectives.all_reduce(x)


@dataclass(frozen=True, kw_only=True)
class AllGatherSpec(Spec):
    """A gather of columns.

    Attributes:
        widths: Of each rank's `x`.
    """

    widths: tuple[int, ...]


class AllGather(nn.Module):
    """The ranks' `x`, side by side."""

    def __init__(self, spec: AllGatherSpec, collectives: Collectives) -> None:
        super().__init__()
        self.spec, self.collectives = spec, collectives

    def forward(self, x: Tensor) -> Tensor:
        widths = self.spec.widths
        parts = self.collectives.all_gather(F.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
