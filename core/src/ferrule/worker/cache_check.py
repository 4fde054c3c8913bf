"""Refusing an FP8 KV cache for a model that it ruins.

e4m3 keeps four bits of a value. Where keys carry large offsets, as Pythia's do, no scale helps and
the answers become noise. Only running the model tells, so that is done at start-up.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ferrule.backend.layout import SPARE_SLOT, chunk_layout, own_state_slots

from .protocol import Admission, SamplerSettings, Step
from .runner import Runner

MAX_PERPLEXITY_RISE = 0.1
_NUM_TOKENS, _CONTEXT_LEN = 512, 128


def check_fp8_cache(name: str, rounded: Runner, exact: Runner) -> None:
    """Both run one model, the second with a cache in its dtype. All ranks call it together.

    After random prompts, `exact` samples a token and `rounded` scores it. The mean gap between the
    two logprobs estimates the KL divergence, which is the log of the rise in perplexity.
    """
    num_blocks = min(-(-_CONTEXT_LEN // exact.setup.block_size), exact.setup.limits.max_seq_blocks)
    rounded.allocate_cache(num_blocks)
    exact.allocate_cache(num_blocks)
    gaps = []
    for step in _sampling_steps(exact, num_blocks):
        size = len(step.token_ids)
        sampled, logprobs, _ = exact.execute(step)()
        targets = sampled[:size].clip(0)
        scored = rounded.execute(replace(step, sample_rows=targets[:0], targets=targets))().logprobs
        assert logprobs
        assert scored
        gaps.append(logprobs.logprobs[:size] - scored.logprobs[:size])
    place, gap = exact.setup.options.placement, np.concatenate(gaps).mean()
    if place.stage == place.num_stages - 1 and gap > math.log1p(MAX_PERPLEXITY_RISE):
        raise ValueError(
            f"kv_cache_dtype='fp8' raises the perplexity of {name!r} by {np.expm1(gap):.0%}, and "
            f"the limit is {MAX_PERPLEXITY_RISE:.0%}: its keys need more bits than FP8 has; "
            "use kv_cache_dtype='auto'"
        )


def _sampling_steps(runner: Runner, num_blocks: int) -> Iterator[Step]:
    """Seeded prompts, one at a time and in chunks, with a sample after each of their tokens."""
    setup, limits, random = runner.setup, runner.setup.limits, np.random.default_rng(0)
    blocks = np.arange(len(setup.cache_groups) * num_blocks, dtype=np.int32) + 1
    tables = blocks.reshape(-1, 1, num_blocks)
    length = min(num_blocks * setup.block_size, _CONTEXT_LEN)
    for seed in range(-(-_NUM_TOKENS // length)):
        prompt = random.integers(setup.vocab_size, size=length, dtype=np.int32)
        admissions = [Admission(0, SamplerSettings(), seed, prompt, prompt[:0])]
        for start in range(0, length, limits.max_num_seqs):
            tokens = prompt[start : start + limits.max_num_seqs]
            starts, shape = np.array([start], np.int32), limits.shape(len(tokens))
            layout = chunk_layout(shape, setup.block_size, starts, starts + len(tokens), tables)
            yield Step(
                layout=layout,
                token_ids=tokens,
                logit_indices=np.arange(len(tokens), dtype=np.int32),
                num_logprobs=np.zeros_like(tokens),
                sample_rows=np.zeros_like(tokens),
                targets=tokens[:0],
                admissions=admissions,
                state_slots=own_state_slots(layout, SPARE_SLOT),
            )
