"""A model's slots for LoRA adapters, and where in them each checkpoint matrix's change goes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import Adapt, AdaptSpec, Node, Setup
from ferrule.backend.buffers import HOST
from ferrule.weights.adapter import ExpertSizes, Piece, experts_target
from ferrule.weights.stored import Origin

from .expert_adapters import ExpertSlots, ExpertsPlace, expert_sizes
from .unloaded import UnloadedEmbedding, UnloadedExperts, UnloadedLinear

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
        expert_targets: The same for experts, by layer.
    """

    def __init__(self, setup: Setup, nodes: Sequence[Node]) -> None:
        """`nodes` are those of the whole model."""
        self._setup = setup
        self._ops: list[Adapt] = []
        self._again: Iterator[Adapt] | None = None
        self._places: dict[str, list[_Place]] = {}  # several, for a fused matrix
        self._rank = -(-setup.options.max_adapter_rank // _RANK_UNIT) * _RANK_UNIT
        self._experts: dict[int, ExpertsPlace] = {}
        self._parts: dict[str, tuple[int, str]] = {}  # the layer and part of each stacked target
        self.expert_targets: dict[int, ExpertSizes] = {}
        if setup.options.adapts_experts:
            self.expert_targets = {
                node.layer: expert_sizes(node.op)
                for node in nodes
                if node.is_a(UnloadedExperts) and node.layer is not None
            }
        self.targets = {each.name: each.shape for node in nodes for each in self._origins(node)}

    def rewound(self) -> "AdapterSlots":
        """For loading the same model again: `adapt` now gives the ops that it gave before."""
        self._again = iter(self._ops)
        return self

    def adapt_experts(self, node: Node) -> ExpertSlots | None:
        """Those for a node's unloaded experts, if adapters may change them."""
        if not node.is_a(UnloadedExperts) or (layer := node.layer) not in self.expert_targets:
            return None
        assert layer is not None
        if layer not in self._experts:
            self._experts[layer] = ExpertsPlace.of(node.op, self._rank, self._setup)
            self._parts |= {experts_target(layer, x): (layer, x) for x in ("gate", "up", "down")}
        return self._experts[layer].slots

    def adapt(self, node: Node) -> Adapt | None:
        """The op to follow an unloaded one, if adapters may change that."""
        if not (origins := self._origins(node)):
            return None
        if self._again:
            return next(self._again)
        op, widths = node.op, tuple(len(origin.rows) for origin in origins)
        is_embedding = isinstance(op, UnloadedEmbedding)
        spec = AdaptSpec(
            in_features=len(origins[0].columns),
            out_features=sum(widths),
            widths=widths,
            num_slots=self._setup.options.num_adapter_slots,
            rank=self._rank,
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
            groups = [(op.down, op.up) for op in self._ops]
            for buffer in chain(*groups, *(place.slots for place in self._experts.values())):
                zeros = torch.zeros((), dtype=dtype, device=HOST).expand(buffer.shape[-1])
                self._write(buffer, slot, 0, buffer.shape[1:-1].numel(), zeros)
        for target, rank, down_bytes, up_bytes in piece:
            down = torch.frombuffer(down_bytes, dtype=dtype).view(rank, -1)
            up = torch.frombuffer(up_bytes, dtype=dtype).view(-1, rank)
            if target in self._parts:
                self._write_experts(slot, *self._parts[target], down, up)
            for origin, op, part, first_row, scale in self._places.get(target, ()):
                self._write(
                    op.down, slot, part * op.spec.rank, rank, down[:, _index(origin.columns)]
                )
                rows = F.pad(up[_index(origin.rows)] * scale, (0, op.spec.rank - rank))
                self._write(op.up, slot, first_row, len(rows), rows)

    def _write_experts(self, slot: int, layer: int, part: str, down: Tensor, up: Tensor) -> None:
        count, rank = self.expert_targets[layer].num_experts, len(down)
        stacks = down.view(count, rank, -1), up.view(count, -1, rank)
        for buffer, start, rows in self._experts[layer].rows(part, *stacks):
            self._write(buffer, slot, start, len(rows), rows)

    def _origins(self, node: Node) -> list[Origin]:
        """Where experts may change, so may what is kept exact beside them: their routers."""
        return _origins(node.op, even_exact=node.layer in self.expert_targets)

    def _write(self, buffer: Tensor, slot: int, start: int, count: int, values: Tensor) -> None:
        start += slot * buffer.shape[1:-1].numel()
        self._setup.buffers.write(buffer, np.arange(start, start + count, dtype=np.int32), values)


def _origins(op: object, *, even_exact: bool) -> list[Origin]:
    """An embedding counts as the matmul of a one-hot row, and so is transposed."""
    if isinstance(op, UnloadedEmbedding) and op.role == "vocabulary":
        name, (num_ids, width), ids, columns = op.matrix.origin
        assert isinstance(ids, range)
        return [Origin(name, (width, num_ids), columns, ids)]
    if not isinstance(op, UnloadedLinear) or (op.role == "exact" and not even_exact):
        return []
    before, after = op.input_padding
    return [
        Origin(op.alias or name, shape, rows, columns[before : len(columns) - after])
        for name, shape, rows, columns in (matrix.origin for matrix in op.matrices)
    ]


def _index(which: range | Tensor) -> slice | Tensor:
    return slice(which.start, which.stop) if isinstance(which, range) else which
