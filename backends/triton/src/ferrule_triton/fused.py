"""What the nodes of a lowered graph run: each launches a kernel or a few.

Between nodes a value is a contiguous tensor, with three exceptions that `rules.py` arranges. A
matmul may leave [num_partials, num_rows, width] partial sums for the next kernel to add; a norm may
leave its rows in FP8, with their scales, for the matmuls that read them; and a `Split` may leave
views for kernels that take a stride.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ferrule.backend import (
    Adapt,
    AllReduce,
    Attend,
    Batch,
    ExpertMLP,
    LatentAttend,
    Norm,
    Rotary,
    Route,
    Setup,
)

from . import tiles
from .attention import PagedAttention
from .chip import Launcher
from .kernels.adapters import expand
from .kernels.blocks import dequantize
from .kernels.fp8 import ScaledTensor
from .kernels.grouped import multiply_grouped
from .kernels.latent import multiply_heads, store_latent
from .kernels.movement import gather
from .kernels.norm import add_and_normalise, add_partials
from .kernels.pointwise import pointwise
from .kernels.rotary import RotaryArgs
from .kernels.routing import Routes, route, share_out
from .matmuls import Matmul, interleave_gates, readable, upcoming
from .packing import PackedWeight

# With more rows than this, attention reads enough to push prefetched weights out of L2 again.
_MAX_ROWS_TO_PREFETCH_PAST_ATTENTION = 4


class Prefetcher:
    """A kernel that ends by sending for the weights of the matmul that comes next."""

    first: Matmul | None = None
    """The matmul that it begins with."""
    then: Matmul | None = None
    is_before_attention = False


class LoneMatmul(Prefetcher):
    def __init__(self, matmul: Matmul, *, leaves_partials: bool) -> None:
        self.first = self._matmul = matmul
        self._leaves_partials = leaves_partials

    def __call__(self, x: Tensor | ScaledTensor, slots: Tensor | None = None) -> Tensor:
        num_rows = len(x if isinstance(x, Tensor) else x.values)
        is_in_vain = self.is_before_attention and num_rows > _MAX_ROWS_TO_PREFETCH_PAST_ATTENTION
        partials = self._matmul.under(slots)(x, None if is_in_vain else self.then)
        return partials if self._leaves_partials else partials[0]


@dataclass(eq=False, kw_only=True)
class AddNorm(Prefetcher):
    """Adds a branch or two to the residual stream, in place, and normalises it for the next.

    Attributes:
        first: The branch's last matmul, if it is part of this. cuBLAS then adds for nothing.
        branch_norm: Applied to the branch, before `scale` and the gates.
        extras: What the inputs after the stream and the branch are: the LoRA "slots" of `first`,
            "gates" with a factor for each row of the branch, or an "other" branch.
        gain: One factor for all of the sum.
        norm_is_of_residual: `norm` takes the stream as it was before the sum.
        copies_residual: A later node reads the stream as it was.
    """

    launch: Launcher
    first: Matmul | None
    branch_norm: Norm | None
    scale: float | None
    extras: tuple[str, ...]
    gain: Tensor | None
    norm: Norm | None
    norm_is_of_residual: bool
    gives_fp8: bool
    copies_residual: bool = True

    def __call__(
        self, residual: Tensor, x: Tensor, *extras: Tensor
    ) -> Tensor | tuple[Tensor, Tensor | ScaledTensor]:
        given = dict(zip(self.extras, extras, strict=True))
        stream = residual.clone() if self.copies_residual else residual
        others = _stacked(given["other"]) if "other" in given else None
        if self.first:
            partials = self.first.under(given.get("slots")).onto(stream, x, self.then)
        else:
            partials = _stacked(x)
        if partials is None and others is None and self.gain is None and not self.norm:
            return stream
        normed = add_and_normalise(
            self.launch,
            stream,
            partials,
            self.norm,
            branch_norm=self.branch_norm,
            scale=self.scale,
            gates=given.get("gates"),
            others=others,
            stream_gain=self.gain,
            add_last=self.norm_is_of_residual,
            fp8=self.gives_fp8,
        )
        return (stream, normed if self.gives_fp8 else normed.values) if self.norm else stream


def normalize(launch: Launcher, norm: Norm, gives_fp8: bool, x: Tensor) -> Tensor | ScaledTensor:
    normed = add_and_normalise(launch, x, None, norm, fp8=gives_fp8)
    return normed if gives_fp8 else normed.values


def attend(
    op: Attend,
    norms: tuple[Norm, ...],
    rotary: Rotary | None,
    qkv: Tensor,
    rotary_rows: Tensor,
    cache: Tensor,
    batch: Batch,
    *,
    only_stores: bool = False,
) -> Tensor:
    assert isinstance(batch.attention, PagedAttention)
    args = RotaryArgs(rotary.cos_sin if rotary else None, rotary_rows, *norms)
    if only_stores:
        return batch.attention.store(_stacked(qkv), args, cache, op.spec, batch)
    return batch.attention.attend_fused(_stacked(qkv), args, cache, op.spec, batch, op.sinks)


def attend_latent(
    launch: Launcher,
    op: LatentAttend,
    norm: Norm | None,
    rotary: Rotary | None,
    query: Tensor,
    rotary_query: Tensor,
    latent: Tensor,
    rotary_key: Tensor,
    cache: Tensor,
    batch: Batch,
    rotary_rows: Tensor | None = None,
    *,
    only_stores: bool = False,
) -> Tensor:
    """From before the latent's `norm`, and before the rotation."""
    spec, attention = op.spec, batch.attention
    assert isinstance(attention, PagedAttention)
    deterministic = attention.setup.options.deterministic
    key_tile, value_tile = (
        tiles.for_heads(launch.chip, query.dtype, len(query), depth, deterministic=deterministic)
        for depth in (op.key_up.data.shape[1], op.value_up.data.shape[1])
    )
    absorbed = query.new_empty(len(query), spec.num_heads, spec.head_dim)
    multiply_heads(launch, key_tile, query, op.key_up.data, absorbed)
    store_latent(
        launch,
        latent,
        rotary_key,
        batch.plan["slots"][spec.group],
        cache,
        norm=norm,
        cos_sin=rotary.cos_sin if rotary else None,
        rotary_rows=rotary_rows,
        rotary_query=rotary_query,
        query=absorbed,
    )
    if only_stores:
        return absorbed
    size = spec.key_dim + spec.rotary_dim
    expands = len(batch.plan["long"]) > 0 and tiles.can_expand(spec)
    mixed = attention.attend_stored(absorbed.flatten(1), cache, spec, batch, leaves_long=expands)
    if expands:
        query = query.unflatten(1, (spec.num_heads, -1))
        query = torch.cat((query, absorbed[:, :, spec.latent_dim :]), dim=2)
    del absorbed
    out = mixed.new_empty(len(mixed), spec.num_heads, size if expands else spec.value_dim)
    multiply_heads(launch, value_tile, mixed, op.value_up.data, out)
    del mixed
    if expands:
        attention.attend_expanded(op, query, cache, batch, out)
    return out[:, :, : spec.value_dim].flatten(1).contiguous()


def join(launch: Launcher, rows: Tensor | None, *parts: Tensor) -> Tensor:
    """`Concat`, and given `rows` then `SelectRows`."""
    return gather(launch, parts, rows, max(parts, key=Tensor.element_size).dtype)


def gain(launch: Launcher, weight: Tensor, x: Tensor) -> Tensor:
    return pointwise(launch, "scale", x, weight.as_strided((len(x), len(weight)), (0, 1)))


def all_reduce(launch: Launcher, op: AllReduce, dtype: torch.dtype, x: Tensor) -> Tensor:
    return op(add_partials(launch, _stacked(x), dtype))


def gated_activation(launch: Launcher, activation: str, x: Tensor) -> Tensor:
    return pointwise(launch, activation, *x.chunk(2, dim=1))


def shares(launch: Launcher, op: Route, dtype: torch.dtype, scores: Tensor) -> Tensor:
    return share_out(launch, _stacked(scores), op, dtype)


class Experts(Prefetcher):
    """With a `router` its one input is `x`. Otherwise the second is scores, or with no `route` the
    shares themselves."""

    def __init__(
        self,
        op: ExpertMLP,
        router: Matmul | None,
        route: Route | None,
        setup: Setup,
        launch: Launcher,
        *,
        has_logit_rows: bool,
        leaves_partials: bool,
    ) -> None:
        self.first, self._spec, self._route = router, op.spec, route
        self._setup, self._launch = setup, launch
        self._has_logit_rows, self._leaves_partials = has_logit_rows, leaves_partials
        if op.spec.gated:
            interleave_gates(op.up, op.up_bias, op.spec.num_experts)
        self._up_bias, self._down_bias = op.up_bias, op.down_bias
        self._up, self._down = readable(op.up), readable(op.down)
        self._formats = op.up.format, op.down.format
        if setup.dtype == torch.float32 and "fp8" in self._formats:
            raise ValueError("FP8 weights do not go with dtype='float32'; use bfloat16 or float16")

    def __call__(self, batch: Batch, x: Tensor, scores: Tensor | None = None) -> Tensor:
        launch, spec, slots = self._launch, self._spec, batch.plan["slots"][0]
        if self._has_logit_rows:
            slots = slots.index_select(0, batch.logit_indices)
        partial_scores = self.first(x) if self.first else _stacked(scores)
        routes = route(launch, partial_scores, self._route, spec.num_active, x.dtype, slots)
        inner = self._multiply(x, self._up, self._formats[0], self._up_bias, routes)
        partials = self._multiply(
            inner, self._down, self._formats[1], self._down_bias, routes, self.then
        )
        return partials if self._leaves_partials else add_partials(launch, partials, x.dtype)

    def _multiply(
        self,
        x: Tensor,
        weights: ScaledTensor | PackedWeight,
        format: str,
        bias: Tensor | None,
        routes: Routes,
        then: Matmul | None = None,
    ) -> Tensor:
        launch, spec, (num_tokens, depth) = self._launch, self._spec, x.shape[-2:]
        step = launch.chip, x.dtype, spec, num_tokens
        deterministic = self._setup.options.deterministic
        is_busy = tiles.dequantizes_experts(*step, deterministic=deterministic)
        if is_busy and isinstance(weights, PackedWeight):
            weights, format = ScaledTensor(dequantize(launch, weights, x.dtype)), "dense"
        tile = tiles.for_experts(*step, depth, format=format, deterministic=deterministic)
        return multiply_grouped(launch, tile, x, weights, bias, routes, spec, upcoming(then))


def adapt_embedding(
    launch: Launcher, setup: Setup, op: Adapt, y: Tensor, token_ids: Tensor, slots: Tensor
) -> Tensor:
    """Adds LoRA's change to `y` in place. Nothing else reads the embedding's own rows."""
    spec, deterministic = op.spec, setup.options.deterministic
    assert spec.first_id is not None
    ids = (token_ids - spec.first_id).clamp(0, spec.in_features - 1)
    slots = torch.where(ids + spec.first_id == token_ids, slots, -1)
    low = op.down[slots, 0, :, ids].contiguous()
    _, tile = tiles.for_adapters(launch.chip, y.dtype, spec, len(y), deterministic=deterministic)
    return expand(launch, tile, low, slots, op.up, spec.widths, y)


def _stacked(x: Tensor | None) -> Tensor:
    assert x is not None
    return x if x.ndim == 3 else x[None]
