"""Drives a backend's `Sampler` with no engine, and holds every sample to the reference rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import NO_TOKEN, Backend, Sampling, SamplingStages
from ferrule.worker.protocol import SamplerSettings

from .check import require
from .reference_sampling import Draw, Floats, allowed_tokens
from .target import part_setup

_LOGPROB_TOLERANCE = 1e-4
_PADDING = Draw(settings=SamplerSettings(temperature=0), target=0)


class SamplerRig:
    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self.setup = part_setup(backend, vocab_size=vocab_size)
        self.sampler = backend.sampler(self.setup)
        self.random = np.random.default_rng(0)
        self.num_rows = self.setup.limits.max_num_seqs
        self.rows = self.random.permutation(self.num_rows).tolist()
        """Where the state of each draw in a call lives."""

    def logits(self, num_rows: int, spread: float = 2.0) -> Floats:
        return self.exact(spread * self.random.standard_normal((num_rows, self.setup.vocab_size)))

    def exact(self, logits: Floats) -> Floats:
        """The nearest values that every dtype holds. Many come out equal, as in real models."""
        return torch.from_numpy(logits).bfloat16().half().double().numpy()

    def draw(self, settings: SamplerSettings, **fields: Any) -> Draw:
        key0, key1 = self.random.integers(-(2**31), 2**31, 2).tolist()
        return Draw(settings=settings, key=(key0, key1), **fields)

    def check(self, logits: Floats, draws: Sequence[Draw]) -> None:
        """Once as an eager step would run it, and once as a graph does: every stage, padded."""
        for is_graph in (False, True):
            self.admit(draws)
            self.sample(logits, draws, is_graph=is_graph)

    def admit(self, draws: Sequence[Draw]) -> None:
        for row, draw in zip(self.rows, draws, strict=False):
            if draw.bias:
                values = np.array(list(draw.bias.values()), np.float32)
                self.sampler.set_bias(row, _ids(list(draw.bias)), values, draw.other_bias)
            if draw.settings.has_penalties:
                self.sampler.set_history(row, _ids(draw.prompt_ids), _ids(draw.output_ids))

    def sample(
        self, logits: Floats, draws: Sequence[Draw], *, is_graph: bool = False, verify: bool = True
    ) -> list[int]:
        num_padded = self.num_rows - len(draws) if is_graph else 0
        rows = self.rows[: len(draws)] + [self.num_rows] * num_padded
        stages = ~SamplingStages(0) if is_graph else _stages(draws)
        sampling = self._sampling(rows, [*draws, *[_PADDING] * num_padded], stages)
        tensor = torch.from_numpy(np.pad(logits, ((0, num_padded), (0, 0)), mode="edge"))
        tensor = tensor.to(self.setup.dtype if is_graph else torch.float32).to(self.setup.device)
        samples = [x.numpy(force=True) for x in self.sampler.sample(tensor, sampling)]
        require(samples[0].dtype == np.int32, f"token_ids are {samples[0].dtype}, not int32")
        token_ids: list[int] = samples[0][: len(draws)].tolist()
        for index, draw in enumerate(draws if verify else ()):
            shown = replace(draw, bias=dict(list(draw.bias.items())[:4]))
            where = f"\nrow {index} of {len(draws)}, {tensor.dtype} logits, {stages}\n{shown}"
            _verify_token(logits[index], draw, token_ids[index], where)
            if draw.num_logprobs >= 0 and token_ids[index] != NO_TOKEN:
                _verify_logprobs(logits[index], draw, [x[index] for x in samples], where)
        return token_ids

    def upload(self, values: Sequence[float], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.setup.device)

    def _sampling(self, rows: list[int], draws: list[Draw], stages: SamplingStages) -> Sampling:
        settings = {
            name: self.upload(
                [getattr(draw.settings, name) for draw in draws],
                torch.int32 if name == "top_k" else torch.float32,
            )
            for name in vars(_PADDING.settings)
        }
        return Sampling(
            stages=stages,
            rows=self.upload(rows),
            targets=self.upload([draw.target for draw in draws]),
            key0=self.upload([draw.key[0] for draw in draws]),
            key1=self.upload([draw.key[1] for draw in draws]),
            num_logprobs=self.upload([draw.num_logprobs for draw in draws]),
            has_bias=self.upload([bool(draw.bias) for draw in draws]),
            has_penalties=self.upload([draw.settings.has_penalties for draw in draws]),
            **settings,
        )


def _ids(token_ids: Sequence[int]) -> NDArray[np.int32]:
    return np.array(token_ids, np.int32)


def _stages(draws: Sequence[Draw]) -> SamplingStages:
    sampled = [draw.settings for draw in draws if draw.settings.temperature]
    needs = {
        SamplingStages.BIAS: any(draw.bias for draw in draws),
        SamplingStages.PENALTIES: any(draw.settings.has_penalties for draw in draws),
        SamplingStages.NOISE: bool(sampled),
        SamplingStages.TOP_K: any(settings.top_k for settings in sampled),
        SamplingStages.TOP_P: any(settings.top_p < 1 for settings in sampled),
        SamplingStages.LOGPROBS: any(draw.num_logprobs >= 0 for draw in draws),
    }
    return SamplingStages(sum(stage.value for stage, is_needed in needs.items() if is_needed))


def _verify_token(logits: Floats, draw: Draw, token_id: int, where: str) -> None:
    def describe(token: int) -> str:
        if not 0 <= token < len(logits):
            return "NO_TOKEN" if token == NO_TOKEN else f"{token}, which is outside the vocabulary"
        return f"{token} (logit {logits[token]:g}, rank {(logits > logits[token]).sum() + 1})"

    allowed = allowed_tokens(logits, draw)
    if token_id not in allowed:
        raise AssertionError(
            f"the sampler drew {describe(token_id)}; the rule gives {describe(allowed[0])}{where}"
        )


def _verify_logprobs(logits: Floats, draw: Draw, sample: list[Any], where: str) -> None:
    token_id, logprob, rank, top_ids, top_logprobs = sample
    logprobs, k = logits - np.logaddexp.reduce(logits), draw.num_logprobs
    top_ids = top_ids[:k]
    require(
        len(set(top_ids)) == k and all(0 <= token < len(logits) for token in top_ids),
        f"top_ids is {top_ids}, not {k} distinct tokens{where}",
    )
    best = -np.sort(-logprobs)[:k]
    for name, got, expected in (
        ("the token's logprob", logprob, logprobs[token_id]),
        ("the token's rank", rank, (logits > logits[token_id]).sum() + 1),
        ("top_logprobs", top_logprobs[:k], best),
        ("the true logprobs of top_ids", logprobs[top_ids], best),
    ):
        is_close = np.allclose(got, expected, rtol=1e-6, atol=_LOGPROB_TOLERANCE)
        require(is_close, f"{name}: {got}, where the raw logits give {expected}{where}")
