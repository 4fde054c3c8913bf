"""Each running sequence's sampler settings, kept in arrays so that a step costs one gather."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Sampler, Sampling, SamplingStages, Transfers
from ferrule.backend.layout import Ints
from ferrule.backend.sampling import listed_bias

from .acceptance import Cases, Lagging
from .protocol import Admission, Bias, SamplerSettings, Step

INT_FIELDS = (
    "rows",
    "targets",
    "key0",
    "key1",
    "num_logprobs",
    "has_bias",
    "has_penalties",
    "top_k",
)
FLOAT_FIELDS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
_ROWS, _TARGETS, _KEY0, _KEY1, _NUM_LOGPROBS, _HAS_BIAS, _HAS_PENALTIES = range(7)

ALL_STAGES = ~SamplingStages(0)
GUESS_STAGES = SamplingStages.NOISE | SamplingStages.TOP_K | SamplingStages.TOP_P
"""A row's bias and history are those of its next token, and so of no use to later guesses."""
_UNGUESSED = [
    index
    for index, name in enumerate(INT_FIELDS + FLOAT_FIELDS)
    if name.startswith("has_") or name.endswith("_penalty")
]


class SamplingRows:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._spare_row = sampler.setup.limits.max_num_seqs
        num_rows = self._spare_row + 1
        self._fields = np.zeros((len(INT_FIELDS) + len(FLOAT_FIELDS), num_rows), np.int32)
        self._seeds = np.zeros(num_rows, np.uint64)
        self._stages = np.zeros(num_rows, np.int32)
        everything = np.ones(sampler.setup.vocab_size, bool)
        self._open_mask = np.packbits(everything, bitorder="little").tobytes()
        self._write(self._spare_row, SamplerSettings(temperature=0.0))
        self._fields[_TARGETS, self._spare_row] = 0

    def admit(self, admission: Admission) -> None:
        row = admission.row
        self._seeds[row] = admission.seed % 2**64
        self._write(row, admission.settings)
        if self._fields[_HAS_PENALTIES, row]:
            self._sampler.set_history(row, admission.prompt_ids, admission.output_ids)

    def set_biases(self, biases: list[Bias]) -> None:
        flag, vocab_size, masks = SamplingStages.BIAS.value, self._sampler.setup.vocab_size, {}
        for row, mask, token_ids, values in biases:
            has_bias = len(token_ids) > 0 or mask.tobytes() != self._open_mask
            self._fields[_HAS_BIAS, row] = has_bias
            self._stages[row] = self._stages[row] & ~flag | flag * has_bias
            if len(token_ids):
                self._sampler.set_bias(row, *listed_bias(mask, vocab_size, token_ids, values))
            elif has_bias:
                masks[row] = mask
        if masks:
            self._sampler.set_masks(np.fromiter(masks, np.int32), np.stack(list(masks.values())))

    def dummy_writes(self) -> None:
        """Write the spare row's state, which no sample uses, as a device may compile these too."""
        token_ids = np.zeros(1, np.int32)
        self._sampler.set_bias(self._spare_row, token_ids, np.zeros(1, np.float32), 0.0)
        mask = np.frombuffer(self._open_mask, np.uint8)
        self._sampler.set_masks(token_ids + self._spare_row, np.stack([mask]))
        self._sampler.set_history(self._spare_row, token_ids, token_ids)

    def gather(self, step: Step) -> tuple[Ints, SamplingStages]:
        """The fields of `Sampling` as one [num_fields, num_seqs] array, and the stages in use."""
        num_draws, num_logits = len(step.sample_rows), len(step.num_logprobs)
        rows = np.full(step.layout.bucket.num_seqs, self._spare_row)
        rows[:num_draws] = step.sample_rows
        fields = self._fields.take(rows, axis=1)
        fields[_TARGETS, num_draws:num_logits] = step.targets
        fields[_NUM_LOGPROBS, :num_logits] = step.num_logprobs

        stages = SamplingStages(int(np.bitwise_or.reduce(self._stages[rows])))
        if step.graph == "draft_head" and step.kept_rows is not None:
            fields[_ROWS, :num_draws], stages = step.kept_rows, stages & GUESS_STAGES
            fields[_UNGUESSED] = self._fields[_UNGUESSED, self._spare_row, None]
        if step.num_logprobs.max(initial=-1) >= 0:
            stages |= SamplingStages.LOGPROBS
        if SamplingStages.NOISE in stages:
            positions = step.layout.positions[step.logit_indices[:num_draws]] + 1
            keys = noise_keys(self._seeds[step.sample_rows], positions)
            fields[_KEY0 : _KEY1 + 1, :num_draws] = keys
        return fields, stages

    def key_cases(self, step: Step, fields: Ints, stages: SamplingStages) -> Iterator[Cases]:
        """Of the noise's keys in what `gather` made, for a step with lags."""
        if SamplingStages.NOISE in stages:
            tokens = step.logit_indices[: len(step.sample_rows)]
            draws, seqs, lags = Lagging.among(step, tokens)
            positions = step.layout.positions[tokens[draws], None] + 1 - lags
            keys = noise_keys(self._seeds[step.sample_rows[draws], None], positions)
            for field, values in enumerate(keys, _KEY0):
                yield Cases(fields, field * fields.shape[1] + draws, seqs, values)

    def _write(self, row: int, settings: SamplerSettings) -> None:
        self._fields[:, row], self._stages[row] = _encode(settings, self._sampler.setup.vocab_size)
        self._fields[_ROWS, row] = row


@lru_cache(maxsize=256)
def _encode(s: SamplerSettings, vocab_size: int) -> tuple[Ints, int]:
    """One column of fields, and the value of the stages that it needs."""
    top_k = s.top_k if s.top_k < vocab_size else 0
    ints = {"targets": -1, "num_logprobs": -1, "has_penalties": s.has_penalties, "top_k": top_k}
    # Below float32's normal range top_p would round to 0, and keep no token at all.
    floats = vars(s) | {"top_p": max(s.top_p, 1e-30)}
    column = np.concatenate(
        (
            np.array([ints.get(name, 0) for name in INT_FIELDS], np.int32),
            np.array([floats[name] for name in FLOAT_FIELDS], np.float32).view(np.int32),
        )
    )
    stages = SamplingStages.PENALTIES if s.has_penalties else SamplingStages(0)
    if s.temperature:
        stages |= SamplingStages.NOISE
        if top_k:
            stages |= SamplingStages.TOP_K
        if s.top_p < 1:
            stages |= SamplingStages.TOP_P
    return column, stages.value


def as_sampling(fields: Tensor, stages: SamplingStages, transfers: Transfers) -> Sampling:
    """What `SamplingRows.gather` made, once it is on the device."""
    columns = *fields[: len(INT_FIELDS)], *transfers.as_float32(fields[len(INT_FIELDS) :])
    return Sampling(stages=stages, **dict(zip(INT_FIELDS + FLOAT_FIELDS, columns, strict=True)))


def noise_keys(seeds: NDArray[np.uint64], positions: Ints) -> Ints:
    """[2, num_draws] Mixed on the host, since some devices have no 64-bit integers."""
    keys = _mix(_mix(seeds) + positions.astype(np.uint64))
    return np.stack((keys, keys >> 32)).astype(np.int32)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One round of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
