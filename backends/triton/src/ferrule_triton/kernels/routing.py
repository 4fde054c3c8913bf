"""Picking each token's experts, and listing each expert's tokens, in shapes that never change.

A *pair* is a token with one of its experts: number `rank * num_tokens + token`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Route

from ..chip import Launcher, power_of_two
from .chain import start_next, wait_for_inputs
from .matmul import sum_partials

ROUTINGS = ("softmax", "normalised", "sigmoid", "normalised_sigmoid", "sparse_mixer")
_INF = tl.constexpr(float("inf"))
_LEAST = tl.constexpr(-(2**31) + 1)


class Routes(NamedTuple):
    counts: Tensor
    """[num_experts]"""
    pairs: Tensor
    """[num_experts, num_tokens] Each row starts with that expert's pairs."""
    shares: Tensor
    """[num_active, num_tokens] float32"""
    picks: Tensor
    """[num_active, num_tokens] Each pair's expert, or -1 for padding."""


def route(
    launch: Launcher,
    partials: Tensor,
    op: Route | None,
    num_active: int,
    dtype: torch.dtype,
    slots: Tensor | None,
) -> Routes:
    """`partials` sum to the scores or, with no `op`, to the shares themselves.

    A token whose cache slot is 0 is padding, and gets no expert.
    """
    _, num_tokens, num_experts = partials.shape
    picks = partials.new_empty((num_active, num_tokens), dtype=torch.int32)
    shares = torch.empty_like(picks, dtype=torch.float32)
    lists = picks.new_empty(num_experts), picks.new_empty(num_experts, num_tokens)
    own_lists = lists if num_tokens == 1 else (None, None)
    _launch_pick(launch, partials, op, num_active, dtype, slots, picks, shares, *own_lists)
    if num_tokens > 1:
        sizes = picks.numel(), num_tokens
        launch(_group, (num_experts,), picks, *lists, *sizes, BLOCK=2048, num_warps=8)
    return Routes(*lists, shares, picks)


def share_out(launch: Launcher, partials: Tensor, op: Route, dtype: torch.dtype) -> Tensor:
    """[num_tokens, num_experts] float32: the shares alone, with zeros for experts not picked."""
    shares = torch.empty_like(partials[0], dtype=torch.float32)
    _launch_pick(launch, partials, op, op.spec.num_active, dtype, None, None, shares, None, None)
    return shares


def _launch_pick(
    launch: Launcher,
    partials: Tensor,
    op: Route | None,
    num_active: int,
    dtype: torch.dtype,
    *tensors: Tensor | None,
) -> None:
    num_partials, num_tokens, num_experts = partials.shape
    spec = op.spec if op else None
    launch(
        _pick,
        (num_tokens,),
        partials,
        op.bias if op else None,
        op.scales if op else None,
        *tensors,
        DTYPE=getattr(tl, str(dtype if spec else torch.float32).removeprefix("torch.")),
        ROUTING=spec.routing if spec else "given",
        JITTER=spec.jitter if spec else 0.0,
        NUM_PARTIALS=num_partials,
        NUM_EXPERTS=num_experts,
        NUM_ACTIVE=num_active,
        NUM_GROUPS=spec.num_groups if spec else 1,
        NUM_ACTIVE_GROUPS=spec.num_active_groups if spec else 1,
        BLOCK=power_of_two(num_experts),
        num_warps=1,
    )


@triton.jit
def find_tile(
    counts, experts, NUM_EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMN_TILES: tl.constexpr
):
    """This program's expert, or `NUM_EXPERTS` or more if it has none; its count; and the tile.

    Rows vary fastest, so programs that read the same weights run together.
    """
    all_counts = tl.load(counts + experts, experts < NUM_EXPERTS, 0)
    sizes = tl.cdiv(all_counts, ROWS) * COLUMN_TILES
    is_before = tl.cumsum(sizes) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32))
    index = tl.program_id(0) - tl.sum(tl.where(is_before, sizes, 0))
    count = tl.load(counts + expert, expert < NUM_EXPERTS, 1)
    row_tiles = tl.cdiv(count, ROWS)
    return expert, count, index % row_tiles, index // row_tiles


@triton.jit(do_not_specialize=["slots"])
def _pick(
    partials,
    bias,
    scales,
    slots,
    picks,
    shares,
    counts,
    pairs,
    DTYPE: tl.constexpr,
    ROUTING: tl.constexpr,
    JITTER: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_ACTIVE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_ACTIVE_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A lone token is given `counts` and `pairs` too, and lists itself."""
    start_next(CHAINED)
    token, num_tokens, experts = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    is_free = experts < NUM_EXPERTS
    wait_for_inputs(CHAINED)

    at = partials + token * NUM_EXPERTS + experts
    scores = (
        sum_partials(at, is_free, num_tokens * NUM_EXPERTS, NUM_PARTIALS).to(DTYPE).to(tl.float32)
    )
    scores = tl.where(is_free, scores, -_INF)
    order = tl.where(scores == scores, scores, -_INF)  # whatever the scores, picks are distinct
    weights, ranks = tl.exp(scores - tl.max(order)), tl.zeros((BLOCK,), tl.int32)
    if ROUTING == "given":
        order, weights = tl.abs(order), scores
    elif ROUTING == "sigmoid" or ROUTING == "normalised_sigmoid":
        weights = tl.sigmoid(scores)
    elif ROUTING == "softmax" or bias is not None or NUM_GROUPS > 1:
        weights /= tl.sum(weights)
    if bias is not None or NUM_GROUPS > 1:
        order = weights
        if bias is not None:
            order += tl.load(bias + experts, is_free, 0.0)
        order = tl.where(is_free & (order == order), order, -_INF)
    if NUM_GROUPS > 1:
        groups = experts // (NUM_EXPERTS // NUM_GROUPS)
        order = _in_best_groups(order, experts, groups, NUM_GROUPS, NUM_ACTIVE_GROUPS, BLOCK)
    keys = _sortable(order)
    for rank in tl.static_range(NUM_ACTIVE):
        is_best = is_free & (keys == tl.max(tl.where(is_free, keys, _LEAST)))
        is_picked = experts == tl.min(tl.where(is_best, experts, BLOCK))
        if ROUTING == "sparse_mixer":
            best = tl.max(tl.where(is_free, order, -_INF))
            is_far = tl.div_rn(best - scores, tl.maximum(tl.abs(scores), best)) > 2 * JITTER
            rivals = tl.where(is_free & ~is_far, tl.exp(scores - best), 0.0)
            weights = tl.where(is_picked, 1 / tl.sum(rivals), weights)
        ranks = tl.where(is_picked, rank, ranks)
        is_free &= ~is_picked

    is_picked = ~is_free & (experts < NUM_EXPERTS)
    if ROUTING == "normalised" or ROUTING == "normalised_sigmoid":
        total = tl.sum(tl.where(is_picked, weights, 0.0))
        weights /= tl.where(total < 1e-20, 1e-20, total)
    if scales is not None:
        weights *= tl.load(scales + experts, is_picked, 0.0)
    chosen = experts
    if slots is not None:
        chosen = tl.where(tl.load(slots + token) == 0, -1, experts)
    if counts is not None:
        tl.store(counts + experts, (is_picked & (chosen >= 0)).to(tl.int32), experts < NUM_EXPERTS)
        tl.store(pairs + experts, ranks, is_picked)
    if picks is None:
        row = shares + token * NUM_EXPERTS + experts
        tl.store(row, tl.where(is_picked, weights, 0.0), experts < NUM_EXPERTS)
    else:
        tl.store(picks + ranks * num_tokens + token, chosen, is_picked)
        tl.store(shares + ranks * num_tokens + token, weights, is_picked)


@triton.jit
def _sortable(x):
    """Integers in the same order. A warp finds the largest of those in one instruction."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _in_best_groups(
    keys, experts, groups, NUM_GROUPS: tl.constexpr, NUM_KEPT: tl.constexpr, BLOCK: tl.constexpr
):
    """`keys`, with those of the other groups struck out."""
    merits = tl.full((BLOCK,), -_INF, tl.float32)  # each expert has its group's
    for group in tl.static_range(NUM_GROUPS):
        own = tl.where(groups == group, keys, -_INF)
        first = tl.max(own)
        second = tl.max(
            tl.where(experts == tl.min(tl.where(own == first, experts, BLOCK)), -_INF, own)
        )
        merits = tl.where(groups == group, first + second, merits)
    kept = tl.full((BLOCK,), -_INF, tl.float32)
    for _ in tl.static_range(NUM_KEPT):
        is_best = groups == tl.min(tl.where(merits == tl.max(merits), groups, BLOCK))
        kept, merits = tl.where(is_best, keys, kept), tl.where(is_best, -_INF, merits)
    return kept


@triton.jit(do_not_specialize=["num_pairs", "num_tokens"])
def _group(picks, counts, pairs, num_pairs, num_tokens, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    start_next(CHAINED)
    expert, count = tl.program_id(0), 0
    wait_for_inputs(CHAINED)
    for first in range(0, num_pairs, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        is_own = tl.load(picks + indices, indices < num_pairs, -1) == expert
        places = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(pairs + expert * num_tokens + places, indices, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)
