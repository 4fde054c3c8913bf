"""A step's inputs, which travel to the device end to end in one int32 upload."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from ferrule.backend import SamplingStages
from ferrule.backend.layout import Ints

T = TypeVar("T")


class StepInputs(NamedTuple, Generic[T]):
    """Arrays on the host, their shapes, or tensors on the device. Most are fields of `Batch`.

    Attributes:
        sampling: [num_fields, num_seqs] The fields of `Sampling`.
        kept_rows, source_rows: Those of `Step`, padded with the sampler's spare row.
        next_token_ids: With a drafter, whose graph can so read the upload of the graph before it.
    """

    token_ids: T
    positions: T
    logit_indices: T
    sampling: T
    rotary_rows: T | None
    is_embedded: T | None
    adapter_slots: T | None
    state_table: T | None
    horizons: T | None
    kept_rows: T | None
    source_rows: T | None
    next_token_ids: T | None
    plan: Mapping[str, T]

    def batch_fields(self) -> dict[str, Any]:
        others = "sampling", "kept_rows", "source_rows", "next_token_ids"
        return {name: each for name, each in self._asdict().items() if name not in others}

    def flat(self) -> list[T]:
        """In the order of the upload."""
        *own, plan = self
        return [each for each in (*own, *plan.values()) if each is not None]

    def with_flat(self, items: list[Any]) -> "StepInputs[Any]":
        """The inverse of `flat`."""
        rest = iter(items)
        own = [None if each is None else next(rest) for each in self[:-1]]
        return StepInputs._make([*own, dict(zip(self.plan, rest, strict=True))])


InputLayout = StepInputs[tuple[int, ...]]


class Upload(NamedTuple):
    """A step's inputs, the stages that its sampling needs, and what the device has got."""

    inputs: StepInputs[Ints]
    stages: SamplingStages
    packed: Tensor


def layout_of(arrays: StepInputs[Ints]) -> InputLayout:
    return arrays.with_flat([array.shape for array in arrays.flat()])


def unpack(layout: InputLayout, packed: Tensor) -> StepInputs[Tensor]:
    """Views of the upload. The last takes the rest of it, however long that is."""
    shapes = layout.flat()
    *ends, _ = accumulate(map(math.prod, shapes))
    parts = packed.tensor_split(ends)  # slices: XLA aborts if a part of `split` is an index
    pairs = zip(parts, shapes, strict=True)
    return layout.with_flat(
        [part if len(shape) == 1 else part.view(shape) for part, shape in pairs]
    )
