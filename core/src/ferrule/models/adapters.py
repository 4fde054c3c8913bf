"""A model's slots for LoRA adapters, and where in them each checkpoint matrix's change goes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ferrule.backend import AdaptedLinear, AdaptedLinearSpec, Setup
from ferrule.weights.stored import Origin

_RANK_UNIT = 8


class Part(NamedTuple):
    """Some of a checkpoint's matrix, and the outputs of a product that it gives."""

    origin: Origin
    outputs: slice
    """Fewer than the part's width where zero rows fill out a shard."""


class Site(NamedTuple):
    layer: AdaptedLinear
    parts: list[Part]


class AdapterSlots:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.sites: list[Site] = []
        """Those that this rank holds."""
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
        starts = [sum(widths[:index]) + padding[0] for index in range(len(widths))]
        parts = [Part(o, slice(s, s + len(o.rows))) for o, s in zip(origins, starts, strict=True)]
        self.sites.append(Site(AdaptedLinear(spec, base, down, up), parts))
        return self.sites[-1].layer

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._setup.dtype, device=self._setup.device)
