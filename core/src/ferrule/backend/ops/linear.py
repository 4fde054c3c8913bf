"""The ops that read a matrix."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats import fp8
from ..formats.weight import Weight
from ..specs import Spec


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec(Spec):
    """A table of rows.

    Attributes:
        first_id: The table is one rank's shard, which starts at this id. Other ids give zeros.
    """

    vocab_size: int
    hidden_size: int
    scale: float = 1.0
    first_id: int | None = None


class Embedding(nn.Module):
    """The table's row for each token id or position, [num_tokens] int32, times `spec.scale`."""

    def __init__(
        self, spec: EmbeddingSpec, weight: Weight, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is the model's, which a quantised weight does not tell."""
        super().__init__()
        self.spec, self.weight, self.dtype = spec, weight, dtype or weight.data.dtype

    def forward(self, ids: Tensor) -> Tensor:
        if self.spec.first_id is None:
            return self._rows(ids)
        rows = ids - self.spec.first_id
        held = rows.clamp(0, self.spec.vocab_size - 1)
        return torch.where((held == rows)[:, None], self._rows(held), 0)

    def _rows(self, rows: Tensor) -> Tensor:
        stored = Weight(self.weight.data.index_select(0, rows), self.weight.format)
        x = stored.decoded(self.dtype)
        return x if self.spec.scale == 1 else x * self.spec.scale


@dataclass(frozen=True, kw_only=True)
class LinearSpec(Spec):
    """A matmul's sizes.

    Attributes:
        input_padding: The zeros before and after the input, for a shard of whole blocks.
        has_order: The weight's columns are sorted by their groups, as after GPTQ's `desc_act`.
    """

    in_features: int
    out_features: int
    input_padding: tuple[int, int] = (0, 0)
    has_order: bool = False


class Linear(nn.Module):
    """`x @ weight.T + bias`. An image encoder's `x` has more than two axes.

    Attributes:
        order: With `spec.has_order`, [in_features] int32: the input that each column multiplies.
    """

    def __init__(
        self,
        spec: LinearSpec,
        weight: Weight,
        bias: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.weight, self.bias, self.order = spec, weight, bias, order

    def forward(self, x: Tensor) -> Tensor:
        if self.order is not None:
            x = x.index_select(-1, self.order)
        if any(self.spec.input_padding):
            x = F.pad(x, self.spec.input_padding)
        if self.weight.format == "fp8":
            assert self.weight.scales is not None
            return fp8.linear(x, self.weight.data, self.weight.scales, self.bias)
        if len(runs := self.weight.runs()) == 1:
            return F.linear(x, self.weight.decoded(x.dtype), self.bias)
        y = torch.cat([F.linear(x, run.decoded(x.dtype)) for run in runs], dim=-1)
        return y if self.bias is None else y + self.bias


class JoinedLinear(nn.Module):
    """A `Linear` whose rows differ in format: the outputs of its `parts`, side by side."""

    def __init__(self, spec: LinearSpec, parts: Iterable[nn.Module]) -> None:
        super().__init__()
        self.spec, self.parts = spec, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)
