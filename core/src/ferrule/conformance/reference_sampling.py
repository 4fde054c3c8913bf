"""The rule of `ferrule.backend.sampling` once more: one row at a time, in float64, by sorting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ferrule.backend import NO_TOKEN
from ferrule.worker.protocol import SamplerSettings

Floats = NDArray[np.float64]

# Scores this close may fall either way in float32, and so may masses this close in ratio.
_NEAR_TIE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Draw:
    """All that decides one token, but for its logits."""

    settings: SamplerSettings
    key: tuple[int, int] = (0, 0)
    bias: Mapping[int, float] = field(default_factory=dict)
    other_bias: float = 0.0
    prompt_ids: Sequence[int] = ()
    output_ids: Sequence[int] = ()
    target: int = -1
    num_logprobs: int = -1


def allowed_tokens(logits: Floats, draw: Draw) -> list[int]:
    """The one right token, with any that only rounding keeps from winning."""
    scores, settings = _adjusted(logits, draw), draw.settings
    if not math.isfinite(scores.max()):
        return [NO_TOKEN]
    if draw.target >= 0:
        return [draw.target]
    if settings.temperature == 0:
        close = np.flatnonzero(scores >= scores.max() - _NEAR_TIE)
        return close[np.unique(scores[close], return_index=True)[1]].tolist()
    scores = (scores - scores.max()) / settings.temperature
    surely, possibly = _survivors(scores, settings)
    noisy = scores + noise(draw.key, len(scores))
    return np.flatnonzero(possibly & (noisy >= noisy[surely].max() - _NEAR_TIE)).tolist()


def probabilities(logits: Floats, draw: Draw) -> Floats:
    scores = _adjusted(logits, draw)
    scores = (scores - scores.max()) / draw.settings.temperature
    mass = np.exp(scores) * _survivors(scores, draw.settings)[1]
    return mass / mass.sum()


def noise(key: tuple[int, int], vocab_size: int) -> Floats:
    key0, key1 = (np.uint32(part % 2**32) for part in key)
    bits = _hash(_hash(np.arange(vocab_size, dtype=np.uint32) + key0) ^ key1) % 2**31
    uniform = np.minimum((bits.astype(np.float32) + np.float32(0.5)) / 2**31, 1 - 2**-24)
    return -np.log(-np.log1p(-uniform.astype(np.float64)))


def _hash(x: NDArray[np.integer]) -> NDArray[np.integer]:
    """On uint32, which wraps and shifts in zeros by itself."""
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return x ^ x >> 15


def _adjusted(logits: Floats, draw: Draw) -> Floats:
    settings, bias = draw.settings, np.full(len(logits), draw.other_bias)
    bias[list(draw.bias)] = list(draw.bias.values())
    scores = logits + bias
    for token in {*draw.prompt_ids, *draw.output_ids}:
        scores[token] *= settings.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        if count := draw.output_ids.count(token):
            scores[token] -= settings.frequency_penalty * count + settings.presence_penalty
    return scores


def _survivors(
    scores: Floats, settings: SamplerSettings
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The tokens that stay however a near-tie falls, and those that may. The best score is 0."""
    order = np.argsort(-scores)
    depths = -scores[order]
    surely_ahead = np.searchsorted(depths, -scores - _NEAR_TIE)
    # A token's near-ties may overtake it, though its exact ties may not.
    first_tie, last_tie = (np.searchsorted(depths, -scores, side) for side in ("left", "right"))
    last_near = np.searchsorted(depths, -scores + _NEAR_TIE, "right")

    floor = math.log(settings.min_p) if settings.min_p else -math.inf
    top_k = settings.top_k or len(scores)
    surely = (scores >= floor + _NEAR_TIE) & (first_tie + last_near - last_tie < top_k)
    possibly = (scores >= floor - _NEAR_TIE) & (surely_ahead < top_k)
    if settings.top_p < 1:
        least, most = (
            np.append(0, (np.exp(scores) * stays)[order].cumsum()) for stays in (surely, possibly)
        )
        most_ahead = most[first_tie] + most[last_near] - most[last_tie]
        surely &= most_ahead < settings.top_p * least[-1] * (1 - _NEAR_TIE)
        possibly &= least[surely_ahead] < settings.top_p * most[-1] * (1 + _NEAR_TIE)
    return surely | (scores == 0), possibly
