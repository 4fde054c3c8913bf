"""`logprobs_mode="processed_logprobs"`: those of the distribution that a token was sampled from."""

import math
from functools import partial

import torch
from torch import Tensor

from ferrule.backend import Backend, Collectives, Sampler, Samples, Sampling, SamplingStages, Setup
from ferrule.backend.sampling import filter_logits
from ferrule.backend.shapes import Shape
from ferrule.models.model import Model

from .protocol import Step
from .runner import Runner, Wait


class ProcessedLogprobsRunner(Runner):
    """The backend's sampler picks the token as ever, and the logprobs are worked out beside it.

    A captured graph has every stage, and would pay for all of them in each step. So where programs
    retain their logits, they keep the raw sampler, and a step with logprobs samples after them.
    """

    def __init__(
        self, backend: Backend, setup: Setup, model: Model, collectives: Collectives | None = None
    ) -> None:
        super().__init__(backend, setup, model, collectives)
        self._samples_late = self.graphs.retains_logits and self._place.num_stages == 1
        self._sample_raw = self._sample
        self._sample = self._over_ranks(partial(sample_processed, self._sampler))

    def execute(self, step: Step) -> Wait:
        if self._samples_late and step.num_logprobs.max(initial=-1) >= 0:
            return self.defer(step)([])
        return super().execute(step)

    def dummy_run(self, bucket: Shape, *, compile: bool = False) -> None:
        sample = self._sample
        if compile and self._samples_late:
            self._sample = self._sample_raw
        try:
            super().dummy_run(bucket, compile=compile)
        finally:
            self._sample = sample


def sample_processed(sampler: Sampler, logits: Tensor, sampling: Sampling) -> Samples:
    """A scored prompt token has neutral settings, and so its raw logprobs."""
    if SamplingStages.LOGPROBS not in sampling.stages:
        return sampler.sample(logits, sampling)
    scores = sampler.adjust(logits.float(), sampling)  # before the token joins the history
    token_ids = sampler.sample(logits, sampling).token_ids
    index = token_ids.clamp(0, scores.shape[1] - 1)[:, None].long()
    if SamplingStages.NOISE in sampling.stages:
        scores, stays = filter_logits(scores, sampling)
        stays |= sampling.temperature[:, None] == 0
        # At the very edge of top_p or min_p, a kernel's rounding may have kept one token more.
        ids = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
        scores = torch.where(stays | (ids == token_ids[:, None]), scores, -math.inf)
    logprobs = scores.log_softmax(dim=1)
    ranks = (scores > scores.gather(1, index)).sum(dim=1, dtype=torch.int32) + 1
    top_logprobs, top_ids = logprobs.topk(sampler.setup.max_logprobs, dim=1)
    return Samples(token_ids, logprobs.gather(1, index)[:, 0], ranks, top_ids.int(), top_logprobs)
