"""A mixture's experts, at a cost in proportion to those that are chosen."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from ..formats.weight import DECODED_AT_ONCE, Weight
from ..ops.experts import ExpertMLP
from ..ops.pointwise import ACTIVATIONS
from .indices import numbers, take_rows

_TILE_LENS = 8, 128  # the least and the most, unless there are fewer rows
_FREE_ROWS = 128  # up to here a matmul takes about as long as reading its weights
_MAX_GATHERED_VALUES = 2**28  # bounds the default's temporaries


class TiledExperts(nn.Module):
    """An `ExpertMLP` whose rows are sorted by expert, into tiles that each meet one's weights.

    The default `matmul` gathers those weights. Override it if the chip can read them in place.
    """

    def __init__(self, op: ExpertMLP) -> None:
        super().__init__()
        self.op = op

    @staticmethod
    def covers(op: nn.Module) -> TypeGuard[ExpertMLP]:
        sizes = "num_experts", "num_active", "hidden_size", "inner_size"
        options = "gated", "limit", "alpha", "up_offset", "has_bias", "scales_input"
        return type(op) is ExpertMLP and op.spec.only_uses(*sizes, *options, activation=ACTIVATIONS)

    def matmul(self, tiles: Tensor, weight: Weight, experts: Tensor, count: Tensor) -> Tensor:
        """Each of `tiles`, [num_tiles, tile_len, in_features], times its expert's part of `weight`.

        `experts` is [num_tiles] int32. Only the first `count` tiles, an int32 scalar, are read.
        """
        num_rows = len(weight.data) // self.op.spec.num_experts
        most = _MAX_GATHERED_VALUES if weight.format == "dense" else DECODED_AT_ONCE
        at_once = max(most // (num_rows * tiles.shape[2]), 1)
        results = []
        for start in range(0, len(tiles), at_once):
            own = Weight(
                self._of_experts(weight.data, experts[start : start + at_once]), weight.format
            )
            matrices = own.decoded(tiles.dtype).unflatten(0, (-1, num_rows))
            results.append(tiles[start : start + at_once] @ matrices.mT)
        return torch.cat(results)

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        op, spec = self.op, self.op.spec
        num_active = min(spec.num_active, spec.num_experts)
        gathers = type(self).matmul is TiledExperts.matmul
        most_are_chosen = len(x) <= _FREE_ROWS and len(x) * num_active >= spec.num_experts
        if gathers and most_are_chosen and op.up.format == op.down.format == "dense":
            return op(x, shares)  # it reads each once, with no copy

        chosen = shares.abs().topk(num_active).indices
        picked = shares.gather(1, chosen)[..., None]
        tokens, experts, count, places = _sort(chosen, spec.num_experts)

        def project(tiles: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
            y = self.matmul(tiles, weight, experts, count)
            return y if bias is None else y + self._of_experts(bias, experts).view(len(y), 1, -1)

        tiles = take_rows(x, tokens)
        if spec.scales_input:
            own = take_rows(shares.flatten(), tokens * spec.num_experts + experts[:, None])
            tiles = (tiles * own[..., None]).to(x.dtype)
        parts = project(tiles, op.up, op.up_bias).chunk(spec.num_up_parts, dim=2)
        inner = op._activated(*parts).to(x.dtype)
        y = take_rows(project(inner, op.down, op.down_bias).flatten(0, 1), places).float()
        y = torch.where(picked == 0, 0, y if spec.scales_input else y * picked)
        return y.sum(dim=1).to(x.dtype)

    def _of_experts(self, x: Tensor, experts: Tensor) -> Tensor:
        return x.unflatten(0, (self.op.spec.num_experts, -1)).index_select(0, experts).flatten(0, 1)


def _sort(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A counting sort of `chosen`, [num_tokens, num_active], which has no expert twice in a row.

    It gives each tile's tokens, each tile's expert, how many tiles are in use, and the place of
    each choice among all the tiles' rows.
    """
    num_tokens, num_active = chosen.shape
    num_tiles, tile_len = _tiling(num_tokens, num_active, num_experts)
    is_chosen = (chosen.int()[..., None] == numbers(num_experts, chosen)).any(dim=1)
    ranks = is_chosen.int().cumsum(0, dtype=torch.int32)
    sizes = (ranks[-1] + (tile_len - 1)) // tile_len
    ends = sizes.cumsum(0, dtype=torch.int32)
    places = ((ends - sizes) * tile_len + ranks - 1).gather(1, chosen)
    owners = numbers(num_tokens, chosen)[:, None].expand(chosen.shape).flatten()
    tokens = owners.new_zeros(num_tiles * tile_len).index_put((places.flatten(),), owners)
    experts = (ends[:-1] <= numbers(num_tiles, chosen)[:, None]).sum(dim=1, dtype=torch.int32)
    return tokens.view(num_tiles, tile_len), experts, ends[-1], places


def _tiling(num_tokens: int, num_active: int, num_experts: int) -> tuple[int, int]:
    """The most tiles that any routing needs, and their length: twice an expert's usual rows."""
    num_pairs, (least, most) = num_tokens * num_active, _TILE_LENS
    wanted = 1 << (2 * num_pairs // num_experts - 1).bit_length()
    tile_len = min(max(wanted, least), most, num_tokens)
    num_used = min(num_pairs, num_experts)
    worst = num_used + (num_pairs - num_used) // tile_len
    return min(worst, num_used * -(-num_tokens // tile_len)), tile_len
