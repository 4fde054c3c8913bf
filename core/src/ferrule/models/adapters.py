"""A model's slots for LoRA adapters, and where in them each checkpoint matrix's change goes."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import Adapt, AdaptSpec, Node, Setup
from ferrule.backend.buffers import HOST
from ferrule.weights.adapter import Piece
from ferrule.weights.stored import Origin

from .unloaded import UnloadedEmbedding, UnloadedLinear

_RANK_UNIT = 8


class _Place(NamedTuple):
    origin: Origin
    op: Adapt
    part: int
    first_row: int
    scale: float


class AdapterSlots:
    """The `Adapt` ops of one rank.

    Attributes:
        targets: The whole shape of each matrix that an adapter may change, on any rank.
    """

    def __init__(self, setup: Setup, nodes: Iterable[Node]) -> None:
        """`nodes` are those of the whole model."""
        self._setup = setup
        self._ops: list[Adapt] = []
        self._again: Iterator[Adapt] | None = None
        self._places: dict[str, list[_Place]] = {}  # several, for a fused matrix
        self.targets = {each.name: each.shape for node in nodes for each in _origins(node.op)}

    def rewound(self) -> "AdapterSlots":
        """For loading the same model again: `adapt` now gives the ops that it gave before."""
        self._again = iter(self._ops)
        return self

    def adapt(self, op: object) -> Adapt | None:
        """The op to follow an unloaded one, if adapters may change that."""
        if not (origins := _origins(op)):
            return None
        if self._again:
            return next(self._again)
        options, widths = self._setup.options, tuple(len(origin.rows) for origin in origins)
        is_embedding = isinstance(op, UnloadedEmbedding)
        spec = AdaptSpec(
            in_features=len(origins[0].columns),
            out_features=sum(widths),
            widths=widths,
            num_slots=options.num_adapter_slots,
            rank=-(-options.max_adapter_rank // _RANK_UNIT) * _RANK_UNIT,
            first_id=origins[0].columns.start if is_embedding else None,
        )
        zeros, dtype = self._setup.buffers.zeros, self._setup.dtype
        down = zeros((spec.num_slots, len(widths), spec.rank, spec.in_features), dtype)
        adapt = Adapt(spec, down, zeros((spec.num_slots, spec.out_features, spec.rank), dtype))
        self._ops.append(adapt)
        scale = op.scale if isinstance(op, UnloadedEmbedding) else 1.0
        for part, (origin, row) in enumerate(
            zip(origins, accumulate(widths, initial=0), strict=False)
        ):
            self._places.setdefault(origin.name, []).append(_Place(origin, adapt, part, row, scale))
        return adapt

    def write(self, slot: int, is_first: bool, piece: Piece) -> None:
        """Each rank takes its rows of `up` or its columns of `down`, as it did of the matrix."""
        dtype = self._setup.dtype
        if is_first:
            for buffer in (buffer for op in self._ops for buffer in (op.down, op.up)):
                zeros = torch.zeros((), dtype=dtype, device=HOST).expand(buffer.shape[-1])
                self._write(buffer, slot, 0, buffer.shape[1:-1].numel(), zeros)
        for target, rank, down_bytes, up_bytes in piece:
            down = torch.frombuffer(down_bytes, dtype=dtype).view(rank, -1)
            up = torch.frombuffer(up_bytes, dtype=dtype).view(-1, rank)
            for origin, op, part, first_row, scale in self._places.get(target, ()):
                self._write(
                    op.down, slot, part * op.spec.rank, rank, down[:, _index(origin.columns)]
                )
                rows = F.pad(up[_index(origin.rows)] * scale, (0, op.spec.rank - rank))
                self._write(op.up, slot, first_row, len(rows), rows)

    def _write(self, buffer: Tensor, slot: int, start: int, count: int, values: Tensor) -> None:
        start += slot * buffer.shape[1:-1].numel()
        self._setup.buffers.write(buffer, np.arange(start, start + count, dtype=np.int32), values)


def _origins(op: object) -> list[Origin]:
    """An embedding counts as the matmul of a one-hot row, and so is transposed."""
    if isinstance(op, UnloadedEmbedding) and op.role == "vocabulary":
        name, (num_ids, width), ids, columns = op.matrix.origin
        assert isinstance(ids, range)
        return [Origin(name, (width, num_ids), columns, ids)]
    if not isinstance(op, UnloadedLinear) or op.role == "exact":
        return []
    before, after = op.input_padding
    return [
        Origin(op.alias or name, shape, rows, columns[before : len(columns) - after])
        for name, shape, rows, columns in (matrix.origin for matrix in op.matrices)
    ]


def _index(which: range | Tensor) -> slice | Tensor:
    return slice(which.start, which.stop) if isinstance(which, range) else which
