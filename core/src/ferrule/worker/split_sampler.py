"""Sampling from logits of which each rank has a run."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import (
    NO_TOKEN,
    Collectives,
    Sampler,
    Samples,
    Sampling,
    SamplingStages,
    gumbel_noise,
)
from ferrule.models.partition import share

LOCAL_STAGES = SamplingStages.NOISE
"""A token's noise depends on its id alone, so the best of the ranks' samples is the sample."""


Sample = Callable[[Tensor, Sampling], Samples]


class SplitSampler:
    """Every rank comes to the same samples, and records them in its own `sampler`."""

    def __init__(
        self,
        sampler: Sampler,
        collectives: Collectives,
        vocabulary: range,
        sample: Sample | None = None,
    ) -> None:
        """`sample` takes whole rows, in place of the sampler's own."""
        self._sample_whole = sample or sampler.sample
        self._sampler, self._collectives, self._first_id = sampler, collectives, vocabulary.start
        size, count = sampler.setup.vocab_size, sampler.setup.options.placement.tensor_size
        self._widths = [len(share(size, rank, count)) for rank in range(count)]

    def sample(self, logits: Tensor, sampling: Sampling) -> Samples:
        if sampling.stages in LOCAL_STAGES:
            return self._draw(logits.float(), sampling)
        runs = self._collectives.all_gather(F.pad(logits, (0, self._widths[0] - logits.shape[1])))
        whole = torch.cat([run[:, :w] for run, w in zip(runs, self._widths, strict=True)], dim=1)
        return self._sample_whole(whole, sampling)

    def _draw(self, x: Tensor, sampling: Sampling) -> Samples:
        gather = self._collectives.all_gather
        peaks = gather(torch.where((x < math.inf).all(dim=1), x.amax(dim=1), math.inf))
        is_sound = (peaks < math.inf).all(dim=0) & (peaks > -math.inf).any(dim=0)
        if SamplingStages.NOISE in sampling.stages:
            temperature = sampling.temperature[:, None]
            scaled = (x - peaks.amax(dim=0)[:, None]) / torch.where(
                temperature == 0, 1, temperature
            )
            noise = gumbel_noise(sampling.key0 + self._first_id, sampling.key1, x.shape[1])
            noisy = torch.where(scaled >= sampling.min_p[:, None].log(), scaled + noise, -math.inf)
            x = torch.where(temperature == 0, x, noisy)

        own = torch.stack((x.amax(dim=1), x.argmax(dim=1).float() + self._first_id))
        scores, ids = gather(own).unbind(1)
        sampled = ids.gather(0, scores.argmax(dim=0, keepdim=True))[0].int()
        token_ids = torch.where(sampling.targets < 0, sampled * is_sound, sampling.targets)
        self._sampler.last_token_ids.index_put_((sampling.rows,), token_ids)
        return Samples(torch.where(is_sound, token_ids, NO_TOKEN), *[x[:, :0]] * 4)
