"""Drives a backend's `Sampler` with no engine, and holds every sample to the reference rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import NO_TOKEN, Backend, Samples, SamplingStages, Shape, padded
from ferrule.backend.layout import Ints
from ferrule.worker.inputs import StepInputs
from ferrule.worker.protocol import SamplerSettings
from ferrule.worker.sampling_rows import ALL_STAGES, FLOAT_FIELDS, INT_FIELDS, as_sampling

from .check import require
from .programs import Programs, padding_inputs
from .reference_sampling import Draw, Floats, allowed_tokens
from .target import Unsupported, part_setup

_LOGPROB_TOLERANCE = 1e-4
_PADDING = Draw(settings=SamplerSettings(temperature=0), target=0)


class SamplerRig:
    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self.setup = part_setup(backend, vocab_size=vocab_size)
        self._programs = Programs(backend, self.setup)
        if self._programs.graphs.samples_on_host:
            raise Unsupported("the core samples for this backend, on the host")
        self.sampler = backend.sampler(self.setup)
        self.random = np.random.default_rng(0)
        self.num_rows = self.setup.limits.max_num_seqs
        self.rows = self.random.permutation(self.num_rows).tolist()
        """Where the state of each draw in a call lives."""
        self._logits = self.setup.buffers.zeros((self.num_rows, vocab_size), torch.float32)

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
        """With `is_graph`: every stage, all rows, and logits in the model's dtype."""
        token_ids: list[int] = []
        while len(token_ids) < len(draws):  # as many at once as a bucket holds
            rest = slice(len(token_ids), len(draws))
            bucket = self._bucket(self.num_rows if is_graph else len(draws[rest]))
            run = slice(rest.start, min(rest.stop, rest.start + bucket.num_seqs))
            stages = ALL_STAGES if is_graph else self._offered(_stages(draws), bucket)
            dtype = self.setup.dtype if is_graph else torch.float32
            samples = self._sample(bucket, logits[run], dtype, self.rows[run], draws[run], stages)
            require(samples[0].dtype == np.int32, f"token_ids are {samples[0].dtype}, not int32")
            for row, draw in enumerate(draws[run]):
                index, token_id = len(token_ids), int(samples[0][row])
                token_ids.append(token_id)
                if verify:
                    shown = replace(draw, bias=dict(list(draw.bias.items())[:4]))
                    where = f"\nrow {index} of {len(draws)}, {dtype} logits, {stages}\n{shown}"
                    _verify_token(logits[index], draw, token_id, where)
                    if draw.num_logprobs >= 0 and token_id != NO_TOKEN:
                        _verify_logprobs(logits[index], draw, [x[row] for x in samples], where)
        return token_ids

    def resolve(self, token_ids: Sequence[int]) -> list[int]:
        bucket = self._bucket(len(token_ids))
        now, later = token_ids[: bucket.num_tokens], token_ids[bucket.num_tokens :]
        (resolved,) = self._programs.run(
            "resolve",
            lambda given: {"token_ids": self.sampler.resolve(given.token_ids)},
            bucket,
            padding_inputs(bucket, token_ids=padded(_ids(now), bucket.num_tokens)),
            idle=lambda: padding_inputs(bucket),
            weights={},
            state=self.sampler.state,
        ).values()
        return resolved[: len(now)].tolist() + (self.resolve(later) if later else [])

    def _bucket(self, num_rows: int) -> Shape:
        """For so many decodes, or else for as many as any bucket holds."""
        shapes = (Shape(count, count, 1, 1, count) for count in range(num_rows, 0, -1))
        return next(filter(None, map(self._programs.buckets.bucket, shapes)))

    def _offered(self, stages: SamplingStages, bucket: Shape) -> SamplingStages:
        """Those of the program that the engine would choose."""
        if bucket not in self._programs.buckets.shapes:
            return stages
        light = self._programs.graphs.light_sampling(bucket)
        return next((each for each in light if stages in each), ALL_STAGES)

    def _sample(
        self,
        bucket: Shape,
        logits: Floats,
        dtype: torch.dtype,
        rows: list[int],
        draws: Sequence[Draw],
        stages: SamplingStages,
    ) -> list[NDArray[Any]]:
        names = Samples._fields if SamplingStages.LOGPROBS in stages else Samples._fields[:1]

        def function(given: StepInputs[Tensor]) -> dict[str, Tensor]:
            sampling = as_sampling(given.sampling, stages, self._programs.transfers)
            samples = self.sampler.sample(self._logits[: bucket.num_seqs].to(dtype), sampling)
            return dict(zip(names, samples, strict=False))

        def inputs(rows: list[int], draws: Sequence[Draw]) -> StepInputs[Ints]:
            count = bucket.num_seqs - len(draws)
            columns = map(_fields, rows + [self.num_rows] * count, [*draws, *[_PADDING] * count])
            return padding_inputs(bucket, sampling=np.stack(list(columns), axis=1))

        whole = np.pad(logits, ((0, bucket.num_seqs - len(logits)), (0, 0)), mode="edge")
        values = torch.from_numpy(whole).float()
        self.setup.buffers.write(self._logits, np.arange(len(whole), dtype=np.int32), values)
        samples = self._programs.run(
            f"sample {stages} from {dtype}",
            function,
            bucket,
            inputs(rows, draws),
            idle=lambda: inputs([], []),
            weights={},
            state=self.sampler.state | {"logits": self._logits},
        )
        return [samples[name] for name in names]


def _fields(row: int, draw: Draw) -> Ints:
    """One row's values of the fields of `Sampling`."""
    values = vars(draw.settings) | {
        "rows": row,
        "targets": draw.target,
        "key0": draw.key[0],
        "key1": draw.key[1],
        "num_logprobs": draw.num_logprobs,
        "has_bias": bool(draw.bias),
        "has_penalties": draw.settings.has_penalties,
    }
    floats = np.array([values[name] for name in FLOAT_FIELDS], np.float32)
    return np.concatenate((_ids([values[name] for name in INT_FIELDS]), floats.view(np.int32)))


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
