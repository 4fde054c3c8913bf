"""The ops of pooling models, as the backend lowers them, against float64."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import (
    Backend,
    Graph,
    Node,
    Pool,
    PoolSpec,
    RaggedAttend,
    RaggedAttentionSpec,
    Setup,
    Shape,
    Split,
    SplitSpec,
    Value,
)
from ferrule.backend.ops.cacheless import PoolMode
from ferrule.worker.pooling_programs import PoolingPrograms

from .check import DTYPES, Check, make_check, require
from .target import Target, open_backend, part_setup

# Times the largest value: a few roundings in each dtype.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_LENS = (1, 65, 3, 16, 17)
_PLAIN = RaggedAttentionSpec(num_heads=2, num_kv_heads=2, head_dim=32, scale=0.25)
_GROUPED = replace(_PLAIN, num_heads=4)
_ONE_HEAD = replace(_PLAIN, num_heads=1, num_kv_heads=1)
_CASES: dict[str, tuple[RaggedAttentionSpec, Sequence[int]]] = {
    "short": (_PLAIN, (2, 16, 1)),
    "many": (_ONE_HEAD, (1,) * 514 + (70,)),
    "causal": (replace(_GROUPED, is_causal=True), _LENS),
    "window": (replace(_PLAIN, window=5), (2, 140)),
    "causal-window": (replace(_ONE_HEAD, window=20, is_causal=True), (140, 9)),
    "bias": (replace(_GROUPED, has_bias=True), _LENS),
    "soft-cap": (replace(_ONE_HEAD, soft_cap=2.0), _LENS),
    "long": (replace(_ONE_HEAD, has_bias=True), (5, 530)),
    "long-window": (replace(_ONE_HEAD, window=65), (530, 5)),
    **{
        f"heads-of-{size}": (replace(_PLAIN, head_dim=size), (70, 2)) for size in (26, 64, 128, 256)
    },
}


def _attention(
    target: Target, spec: RaggedAttentionSpec, lens: Sequence[int], dtype: str | None
) -> None:
    """A token sees the tokens of its own sequence that the spec allows, and no others. A sequence
    of NaN lies among them, and must harm none."""
    backend, setup = _open(target, dtype)
    lens = (lens[0], 7, *lens[1:])
    widths = [n * spec.head_dim for n in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
    qkv = _random(sum(lens), sum(widths)).to(setup.dtype)
    qkv.split(lens)[1].fill_(torch.nan)
    bias = _random(spec.num_heads, 2 * max(lens) - 1) if spec.has_bias else None

    whole, parts, out, batch = (
        Value(sum(widths)),
        tuple(map(Value, widths)),
        Value(widths[0]),
        Value(),
    )
    split = Split(SplitSpec(columns=tuple(pairwise(accumulate(widths, initial=0)))))
    op = RaggedAttend(spec, None if bias is None else setup.buffers.put("bias", bias))
    nodes = [Node(split, (whole,), parts), Node(op, (*parts, batch), (out,))]
    got = _run(backend, setup, nodes, batch, qkv, lens, [0] * len(lens))
    for index, (own, rows) in enumerate(
        zip(qkv.double().split(lens), got.split(lens), strict=True)
    ):
        if index != 1:
            expected = _attend(spec, bias, *own.split(widths, dim=1))
            _compare(rows, expected, setup.dtype, f"sequence {index} of the lengths {lens}")


def _attend(spec: RaggedAttentionSpec, bias: Tensor | None, *qkv: Tensor) -> Tensor:
    query, key, value = (x.unflatten(1, (-1, spec.head_dim)).transpose(0, 1) for x in qkv)
    key, value = (x.repeat_interleave(len(query) // len(key), 0) for x in (key, value))
    length = query.shape[1]
    scores = query @ key.mT * spec.scale
    if bias is not None:
        middle = bias.shape[1] // 2
        scores += torch.stack([bias[:, middle - i :][:, :length] for i in range(length)], dim=1)
    if spec.soft_cap:
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
    reach = (spec.window or length) - 1
    is_seen = torch.ones(length, length).triu(-reach).tril(0 if spec.is_causal else reach)
    return (F.softmax(scores + is_seen.log(), dim=-1) @ value).transpose(0, 1).flatten(1)


def _pool(target: Target, mode: Any, dtype: str | None) -> None:
    """Each sequence is pooled from its token in `logit_indices` to its end."""
    backend, setup = _open(target, dtype)
    lens, skips, width = (1, 70, 4, 33), (0, 3, 3, 0), 136
    x = (_random(sum(lens), width) - 3).to(setup.dtype)  # so that a maximum is below 0
    batch = Value()
    nodes = [Node(Pool(PoolSpec(mode=mode)), (Value(width), batch), (Value(width, "logits"),))]
    got = _run(backend, setup, nodes, batch, x, lens, skips)
    for index, (own, skip) in enumerate(zip(x.double().split(lens), skips, strict=True)):
        rows, places = own[skip:], torch.arange(skip + 1, len(own) + 1).double()
        expected = {
            "first": rows[0],
            "last": rows[-1],
            "max": rows.amax(0),
            "mean": rows.mean(0),
            "mean_sqrt_len": rows.sum(0) / len(rows) ** 0.5,
            "weighted_mean": places @ rows / places.sum(),
        }
        _compare(got[index], expected[mode], setup.dtype, f"sequence {index} of the lengths {lens}")


def _open(target: Target, dtype: str | None) -> tuple[Backend, Setup]:
    backend = open_backend(target, "pooling", dtype=dtype)
    setup = part_setup(backend, dtype=dtype, cache_groups=())
    return backend, replace(
        setup, limits=replace(setup.limits, max_num_tokens=1024, max_num_seqs=1024)
    )


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _run(
    backend: Backend,
    setup: Setup,
    nodes: list[Node],
    batch: Value,
    x: Tensor,
    lens: Sequence[int],
    skips: Sequence[int],
) -> Tensor:
    inputs = {"embeddings": nodes[0].inputs[0], "batch": batch}
    graph = Graph(nodes, inputs=inputs, state={}, outputs={"pooled": nodes[-1].output})
    starts = np.cumsum([0, *lens], dtype=np.int32)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lens])
    arrays = positions, positions, starts[:-1] + np.array(skips, np.int32), starts
    rows = F.pad(x, (0, 0, 0, setup.limits.max_num_tokens - len(x)), value=torch.nan)
    programs = PoolingPrograms(backend, setup, graph, setup.buffers.put("embeddings", rows))
    return torch.tensor(programs.run(Shape(len(x), len(lens), max(lens), 0, 0), *arrays)()).double()


def _compare(got: Tensor, expected: Tensor, dtype: torch.dtype, where: str) -> None:
    error, limit = (got - expected).abs().max(), _TOLERANCES[dtype] * expected.abs().max()
    require(error <= limit, f"{where} is off by {error:.3g}, and the limit is {limit:.3g}")


def checks() -> Iterator[Check]:
    for dtype in DTYPES:
        yield make_check(
            f"pooling/attention/{dtype}", "pooling", _attention, _GROUPED, _LENS, dtype
        )
        yield make_check(f"pooling/mean/{dtype}", "pooling", _pool, "mean", dtype)
    for name, case in _CASES.items():
        yield make_check(f"pooling/attention/{name}", "pooling", _attention, *case, None)
    for mode in sorted(set(get_args(PoolMode)) - {"mean"}):
        yield make_check(f"pooling/{mode.replace('_', '-')}", "pooling", _pool, mode, None)
