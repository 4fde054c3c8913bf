"""Proving at load that packing and paging leave a model's answers as they are.

It all runs in float32, whatever the model's dtype, so that rounding can hide no fault.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ferrule.backend import Attention, Batch, Setup, Shape
from ferrule.backend.layout import chunk_layout

from . import calls
from .code import PreTrained
from .paged import PagedLayer, PagedModel
from .refusal import Unfit
from .survey import Survey

TOLERANCE = 2e-3
"""On the root mean square of a token's logits' errors, as a share of their spread."""

_LONGEST_WINDOW = 128  # a longer one would make the check slow; `survey` has read its mask
_BLOCK_SIZE = 8
_NARROW = (torch.bfloat16, torch.float16)


@torch.no_grad()
def check(model: PreTrained, survey: Survey, setup: Setup) -> float:
    """Returns the error, if it is tolerable. `setup.device` must be where the model is."""
    texts = [text.to(setup.device, torch.int32) for text in random_texts(survey)]
    with _InFloat32():
        calls.use(model, survey.plain_implementation)
        plain = torch.cat(
            [model(input_ids=x[None].long(), use_cache=False).logits[0] for x in texts]
        )
        if not plain.isfinite().all():
            raise Unfit("a plain forward pass gives logits that are not numbers; check its weights")
        _check_positions(model, texts[0], plain[: len(texts[0])])
        calls.use(model, calls.UNMASKED)
        _check_isolation(model, texts[0], survey.max_positions)
        error = logit_error(_paged_logits(model, survey, setup, texts), plain)
    if not error <= TOLERANCE:
        raise Unfit(
            f"with a paged cache its logits are {error:.1%} off those of a plain forward pass, "
            "so its attention does more than it tells the AttentionInterface"
        )
    return error


def random_texts(survey: Survey) -> list[Tensor]:
    """A long one, which passes any short window, and a short one."""
    random = torch.Generator().manual_seed(0)
    windows = (spec.cache.window or 0 for spec in survey.attention)
    longest = 24 + max((w for w in windows if w <= _LONGEST_WINDOW), default=0)
    return [
        torch.randint(survey.vocab_size, (min(length, survey.max_positions),), generator=random)
        for length in (longest, 11)
    ]


def _check_positions(model: PreTrained, text: Tensor, plain: Tensor) -> None:
    inputs = {"input_ids": text[None].long(), "use_cache": False}
    positions = torch.arange(len(text), device=text.device)
    if not logit_error(model(**inputs, position_ids=positions[None]).logits[0], plain) <= TOLERANCE:
        raise Unfit("its positions do not count from 0")


def _check_isolation(model: PreTrained, text: Tensor, max_positions: int) -> None:
    """Outside the attention, a token must not depend on those that it is packed with."""
    positions = torch.arange(len(text), dtype=torch.int32, device=text.device)
    kept, is_other = positions[1::2], positions % 2 == 0
    usual = calls.run(model, calls.own_values, text, positions, kept)
    others = torch.where(is_other, text.roll(1), text)
    if (
        not logit_error(calls.run(model, calls.own_values, others, positions, kept), usual)
        <= TOLERANCE
    ):
        raise Unfit(
            "its tokens mix outside transformers' AttentionInterface, as they do in convolution "
            "and state-space layers, or in attention that bypasses it"
        )
    far = torch.where(is_other, max_positions - 1, positions)
    if not logit_error(calls.run(model, calls.own_values, text, far, kept), usual) <= TOLERANCE:
        raise Unfit("a token's logits depend on the longest position in its batch")
    alone = calls.run(model, calls.own_values, text[1::2], kept, positions[: len(kept)])
    if not logit_error(alone, usual) <= TOLERANCE:
        raise Unfit("it ignores position_ids, and counts the tokens of its batch instead")


def logit_error(logits: Tensor, expected: Tensor) -> float:
    """A few tokens may differ: at a near-tie, even float32's rounding picks another expert."""
    errors = (logits - expected).square().mean(1).sqrt() / expected.std(1).clamp(min=1e-30)
    return float(errors.quantile(0.9))


def _paged_logits(model: PreTrained, survey: Survey, setup: Setup, texts: list[Tensor]) -> Tensor:
    """Two steps of chunks side by side, then one of decodes, through the portable attention."""
    attention = Attention(replace(setup, dtype=torch.float32, block_size=_BLOCK_SIZE))
    num_blocks = len(texts) * -(-len(texts[0]) // _BLOCK_SIZE)
    tables = 1 + np.arange(num_blocks).reshape(-1, len(texts)).T  # the sequences' blocks alternate
    caches = [attention.allocate(spec.cache, 1 + num_blocks) for spec in survey.attention]
    decoder = PagedModel(model, [PagedLayer(spec, i) for i, spec in enumerate(survey.attention)])

    def upload(array: Any) -> Tensor:
        return torch.tensor(array, dtype=torch.int32, device=setup.device)

    lengths = np.array([len(text) for text in texts])
    cuts = [0 * lengths, lengths // 3, lengths - 1, lengths]
    steps = []
    for starts, stops in pairwise(cuts):
        sizes = stops - starts
        shape = Shape(sum(sizes), len(texts), max(sizes), tables.shape[1], tables.size)
        layout = chunk_layout(shape, _BLOCK_SIZE, starts, stops, tables[None].astype(np.int32))
        batch = Batch(
            bucket=layout.bucket,
            token_ids=torch.cat([x[a:b] for x, a, b in zip(texts, starts, stops, strict=True)]),
            positions=upload(layout.positions),
            logit_indices=upload(np.arange(len(layout.positions))),
            plan={name: upload(array) for name, array in attention.plan(layout).items()},
            caches=caches,
            attention=attention,
        )
        steps.append(decoder(batch).split(layout.query_lens.tolist()))
    return torch.cat([chunk for chunks in zip(*steps, strict=True) for chunk in chunks])


class _InFloat32(TorchDispatchMode):
    """Widens each weight as it is used, so that the model is never held twice."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not op.is_view:
            args, kwargs = tree_map(_widen, (args, kwargs))
        return op(*args, **(kwargs or {}))


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
