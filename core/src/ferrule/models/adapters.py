"""A model's slots for LoRA adapters, and where in them each checkpoint matrix's change goes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ferrule.backend import AdaptedEmbedding, AdaptedLinear, AdaptedLinearSpec, Embedding, Setup
from ferrule.weights.adapter import Piece
from ferrule.weights.stored import Origin

_RANK_UNIT = 8


class _Place(NamedTuple):
    origin: Origin
    down: Tensor
    """[num_slots, rank, len(origin.columns)]"""
    up: Tensor
    """[num_slots, len(origin.rows), rank]"""
    scale: float


class AdapterSlots:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._layers: list[tuple[AdaptedLinear, Sequence[Origin], int]] = []
        self._tensors: list[Tensor] = []
        self._places: dict[str, list[_Place]] = {}  # several, for a fused matrix
        self.targets: dict[str, tuple[int, int]] = {}
        """The whole shape of each matrix that an adapter may change, on any rank."""

    def adapt(
        self, base: nn.Module, origins: Sequence[Origin], padding: tuple[int, int], *, is_held: bool
    ) -> nn.Module:
        """`base` gives the rows of `origins` side by side, each with `padding` zeros around it."""
        self.targets |= {origin.name: origin.shape for origin in origins}
        if not is_held:
            return base
        options = self._setup.options
        widths = tuple(len(origin.rows) + sum(padding) for origin in origins)
        spec = AdaptedLinearSpec(
            in_features=len(origins[0].columns),
            out_features=sum(widths),
            widths=widths,
            num_slots=options.num_adapter_slots,
            rank=-(-options.max_adapter_rank // _RANK_UNIT) * _RANK_UNIT,
        )
        down = self._zeros(spec.num_slots, len(widths), spec.rank, spec.in_features)
        up = self._zeros(spec.num_slots, spec.out_features, spec.rank)
        layer: AdaptedLinear
        if isinstance(base, Embedding):
            layer = AdaptedEmbedding(spec, base, down, up)
        else:
            layer = AdaptedLinear(spec, base, down, up)
        self._layers.append((layer, origins, padding[0]))
        return layer

    def settle(self) -> None:
        """Note where the slots lie, once they are on the device.

        It lets go of the layers, which would keep the weights that a backend replaces.
        """
        for layer, origins, before in self._layers:
            self._tensors += layer.down, layer.up
            ups = layer.up.split(list(layer.spec.widths), dim=1)
            scale = layer.base.spec.scale if isinstance(layer.base, Embedding) else 1.0
            for origin, down, up in zip(origins, layer.down.unbind(1), ups, strict=True):
                place = _Place(origin, down, up[:, before : before + len(origin.rows)], scale)
                self._places.setdefault(origin.name, []).append(place)
        self._layers.clear()

    def write(self, slot: int, is_first: bool, piece: Piece) -> None:
        """Each rank takes its rows of `up` or its columns of `down`, as it did of the matrix."""
        if is_first:
            for tensor in self._tensors:
                tensor[slot].zero_()
        dtype = self._setup.dtype
        for target, rank, down_bytes, up_bytes in piece:
            down = torch.frombuffer(down_bytes, dtype=dtype).view(rank, -1)
            up = torch.frombuffer(up_bytes, dtype=dtype).view(-1, rank)
            for place in self._places.get(target, ()):
                place.down[slot, :rank].copy_(down[:, _index(place.origin.columns)])
                place.up[slot, :, :rank].copy_(up[_index(place.origin.rows)] * place.scale)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._setup.dtype, device=self._setup.device)


def _index(which: range | Tensor) -> slice | Tensor:
    return slice(which.start, which.stop) if isinstance(which, range) else which
