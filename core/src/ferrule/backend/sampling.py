"""The sampling rule, and its portable implementation.

A row of logits goes through these stages, in float32:

1. Logprobs are taken from the raw logits.
2. The row's bias is added; `-inf` forbids a token.
3. A token seen in the prompt or output is divided by `repetition_penalty` if positive, else
   multiplied. Then `frequency_penalty * count + presence_penalty * (count > 0)` is subtracted,
   counting the output alone.
4. At temperature 0 the best token wins, the lowest id among equals. Otherwise the logits are
   divided by the temperature, and
5. a token stays if it is at least `min_p` times as likely as the best, if fewer than `top_k`
   beat it, and if those that beat it hold less than `top_p` of the mass that the first two
   tests leave. So equal logits stay or go together.
6. Of those that stay, the largest `logit + gumbel_noise` wins.

The noise depends only on the seed, the position and the token id, so a sample does not depend on
the batch or the chip.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .layout import Ints
from .setup import Setup

NO_TOKEN = -1
"""Sampled from a row that holds NaN or `+inf`, or no finite logit. Its request ends in an error."""


class SamplingStages(enum.Flag):
    """The stages that some row needs, and in a graph perhaps more. The others may be skipped."""

    BIAS = enum.auto()
    PENALTIES = enum.auto()
    NOISE = enum.auto()
    TOP_K = enum.auto()
    TOP_P = enum.auto()
    LOGPROBS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings for each row of logits: contiguous [num_seqs] tensors, int32 or float32.

    Attributes:
        rows: Whose state to use. Padding and scored prompt tokens name the spare row, the last.
        targets: A token to report instead of sampling, or -1. Padding has target 0 and no logprobs.
        key0, key1: The noise's key, which the host derives from the seed and the position.
        num_logprobs: -1 for none, 0 for the chosen token's alone, k for the k likeliest as well.
        has_bias: 0 where the row's stored bias is stale and must be ignored.
        has_penalties: 0 where the row's stored history is stale, and the three penalties are
            neutral.
        top_k: 0 is off.
    """

    stages: SamplingStages
    rows: Tensor
    targets: Tensor
    key0: Tensor
    key1: Tensor
    num_logprobs: Tensor
    has_bias: Tensor
    has_penalties: Tensor
    top_k: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


class Samples(NamedTuple):
    """All but `token_ids` hold only what a row's `num_logprobs` asked for; the rest is junk.

    Attributes:
        token_ids: [num_seqs] int32
        logprobs: [num_seqs] float32
        ranks: [num_seqs] int32: one more than the number of likelier tokens.
        top_ids: [num_seqs, max_logprobs] int32, likeliest first.
        top_logprobs: [num_seqs, max_logprobs] float32
    """

    token_ids: Tensor
    logprobs: Tensor
    ranks: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


def gumbel_noise(key0: Tensor, key1: Tensor, vocab_size: int) -> Tensor:
    """[num_seqs, vocab_size] float32, from wrapping 32-bit integer arithmetic."""
    token_ids = torch.arange(vocab_size, dtype=torch.int32, device=key0.device)
    bits = _mix(_mix(token_ids + key0[:, None]) ^ key1[:, None]) & 0x7FFFFFFF
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # Floats are densest near 0. log1p maps that end to the large noise that rare tokens need.
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """A bijection of int32 with full avalanche."""
    x = (x ^ _shift_right(x, 16)) * 0x21F0AAAD
    x = (x ^ _shift_right(x, 15)) * 0x735A2D97
    return x ^ _shift_right(x, 15)


def _shift_right(x: Tensor, count: int) -> Tensor:
    """A logical shift. Some compilers make a division of `>>`, which rounds negatives up."""
    return torch.bitwise_right_shift(x, x.new_full((), count)) & ((1 << (32 - count)) - 1)


def listed_bias(
    mask: NDArray[np.uint8], vocab_size: int, token_ids: Ints, values: NDArray[Any]
) -> tuple[Ints, NDArray[np.float32], float]:
    """For `set_bias`. It lists the allowed tokens or the forbidden ones, whichever are fewer."""
    is_allowed = np.unpackbits(mask, count=vocab_size, bitorder="little").view(bool)
    lists_bans = 2 * np.count_nonzero(is_allowed) > vocab_size
    is_listed = is_allowed ^ lists_bans
    is_listed[token_ids] = is_listed[0] = True  # so that the list is never empty
    listed = np.flatnonzero(is_listed)
    sums = np.where(is_allowed[listed], np.float32(0), np.float32(-math.inf))
    sums[listed.searchsorted(token_ids)] += values
    return listed.astype(np.int32), sums, 0.0 if lists_bans else -math.inf


class Sampler:
    """Samples tokens, and keeps on the device what each running sequence needs for its next."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        num_rows, zeros = setup.limits.max_num_seqs + 1, setup.buffers.zeros
        self.last_token_ids = zeros((num_rows,), torch.int32)
        self.bias = zeros((num_rows, setup.vocab_size), torch.float32)
        # Twice the count in the output, plus one if the token is in the prompt.
        self.history = zeros((num_rows, setup.vocab_size), torch.int32)

    @property
    def state(self) -> dict[str, Tensor]:
        """The buffers that it keeps between steps."""
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def set_bias(
        self, row: int, token_ids: Ints, values: NDArray[np.float32], others: float
    ) -> None:
        """Called between steps, and in warm-up like `set_history`. The ids are distinct."""
        bias = np.full(self.setup.vocab_size, others, np.float32)
        bias[token_ids] = values
        self._write_row(self.bias, row, bias)

    def set_masks(self, rows: Ints, masks: NDArray[np.uint8]) -> None:
        """Biases that only forbid: each has a bit for each id, lowest first, set if allowed."""
        none = np.empty(0, np.int32)
        for row, mask in zip(rows.tolist(), masks, strict=True):
            self.set_bias(row, *listed_bias(mask, self.setup.vocab_size, none, none))

    def set_history(self, row: int, prompt_ids: Ints, output_ids: Ints) -> None:
        """Called between steps, when a sequence with penalties takes a row."""
        history = 2 * np.bincount(output_ids, minlength=self.setup.vocab_size).astype(np.int32)
        history[prompt_ids] |= 1
        self._write_row(self.history, row, history)

    def resolve(self, token_ids: Tensor) -> Tensor:
        """Replace each `~row` by that row's last token, which the host has not seen yet."""
        last = self.last_token_ids.index_select(0, (~token_ids).clamp(min=0))
        return torch.where(token_ids < 0, last, token_ids)

    def sample(self, logits: Tensor, sampling: Sampling) -> Samples:
        """Apply the rule, and record each token (0 for `NO_TOKEN`) in its row's state."""
        raw = logits.float()
        scores = self.adjust(raw, sampling)
        # Comparisons, since not every device's maximum can come out as NaN or as -inf.
        is_sound = (scores < math.inf).all(dim=1) & (scores > -math.inf).any(dim=1)
        if SamplingStages.NOISE in sampling.stages:
            scores = _perturb(scores, sampling)
        sampled = torch.where(is_sound, scores.argmax(dim=1).int(), 0)
        token_ids = torch.where(sampling.targets < 0, sampled, sampling.targets)

        self.last_token_ids.index_put_((sampling.rows,), token_ids)
        if SamplingStages.PENALTIES in sampling.stages:
            counts = 2 * sampling.has_penalties
            self.history.index_put_((sampling.rows, token_ids), counts, accumulate=True)

        reported = torch.where(is_sound, token_ids, NO_TOKEN)
        if SamplingStages.LOGPROBS not in sampling.stages:
            return Samples(reported, *[raw[:, :0]] * 4)
        logprobs = raw.log_softmax(dim=1)
        index = token_ids[:, None].long()
        ranks = (raw > raw.gather(1, index)).sum(dim=1, dtype=torch.int32) + 1
        top_logprobs, top_ids = logprobs.topk(self.setup.max_logprobs, dim=1)
        return Samples(
            reported, logprobs.gather(1, index)[:, 0], ranks, top_ids.int(), top_logprobs
        )

    def adjust(self, x: Tensor, sampling: Sampling) -> Tensor:
        """Stages 2 and 3. With the feature "processed_logprobs", the core calls it too."""
        if SamplingStages.BIAS in sampling.stages:
            bias = self.bias.index_select(0, sampling.rows)
            x = torch.where(sampling.has_bias[:, None] != 0, x + bias, x)
        if SamplingStages.PENALTIES in sampling.stages:
            history = self.history.index_select(0, sampling.rows)
            repetition = torch.where(history > 0, sampling.repetition_penalty[:, None], 1.0)
            counts = (history >> 1).float()
            x = torch.where(x > 0, x / repetition, x * repetition)
            x = x - sampling.frequency_penalty[:, None] * counts
            x = x - sampling.presence_penalty[:, None] * counts.clamp(max=1)
        return x

    def _write_row(self, table: Tensor, row: int, values: NDArray[np.generic]) -> None:
        self.setup.buffers.write(table, np.array([row], np.int32), torch.from_numpy(values[None]))


def _perturb(logits: Tensor, sampling: Sampling) -> Tensor:
    """Stages 4 to 6, short of the argmax. Greedy rows come back as they are."""
    x, stays = filter_logits(logits, sampling)
    noisy = x + gumbel_noise(sampling.key0, sampling.key1, x.shape[1])
    is_greedy = sampling.temperature[:, None] == 0
    return torch.where(is_greedy, logits, torch.where(stays, noisy, -math.inf))


def filter_logits(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Stages 4 and 5: the logits over the temperature, with the best at 0, and which stay."""
    temperature = sampling.temperature[:, None]
    is_greedy = temperature == 0
    depth = logits.amax(dim=1, keepdim=True) - logits
    x = -depth / torch.where(is_greedy, 1.0, temperature)
    stays = x >= sampling.min_p[:, None].log()

    if SamplingStages.TOP_K in sampling.stages:
        top_k = sampling.top_k[:, None]
        limit = _deepest(lambda d: (depth < d).sum(1, True, dtype=torch.int32) < top_k, top_k)
        stays &= (depth <= limit) | (top_k == 0)
    if SamplingStages.TOP_P in sampling.stages:
        top_p, mass = sampling.top_p[:, None], torch.where(stays, x.exp(), 0.0)
        enough = top_p * mass.sum(1, True)
        limit = _deepest(lambda d: torch.where(depth < d, mass, 0.0).sum(1, True) < enough, top_p)
        stays &= (depth <= limit) | (top_p == 1)
    return x, stays


def _deepest(holds: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """For each row, the largest normal float32 of which `holds` is true, else the smallest.

    It finds the exponent and then each bit of the fraction, in exact arithmetic: no sort, and no
    reading of floats as integers, which not every compiler can do.
    """
    limit = torch.full_like(like, 2.0**-126, dtype=torch.float32)
    for exponent in (64, 64, 64, 32, 16, 8, 4, 2, 1):
        trial = limit * 2.0**exponent
        limit = torch.where(holds(trial), trial, limit)
    power = limit
    for bit in range(1, 24):
        trial = limit + power * 2.0**-bit
        limit = torch.where(holds(trial), trial, limit)
    return limit
