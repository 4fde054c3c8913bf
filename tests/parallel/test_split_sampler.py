"""Ranks, here threads, that each hold a run of the logits draw what one would from all of them."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch

from ferrule.backend import NO_TOKEN, Buffers, Options, Placement, Sampler, Sampling, SamplingStages
from ferrule.models.partition import share
from ferrule.worker.split_sampler import SplitSampler

VOCAB_SIZE, NUM_RANKS, NUM_ROWS = 11, 3, 32


def new_sampler():
    setup = SimpleNamespace(
        options=Options(placement=Placement(tensor_size=NUM_RANKS)),
        limits=SimpleNamespace(max_num_seqs=NUM_ROWS),
        vocab_size=VOCAB_SIZE,
        buffers=Buffers(torch.device("cpu")),
        device="cpu",
    )
    return Sampler(setup)


def draw_on_ranks(logits, sampling):
    offers, barrier = [None] * NUM_RANKS, threading.Barrier(NUM_RANKS, timeout=60)
    sent = [0] * NUM_RANKS

    def draw(rank):
        def all_gather(x):
            offers[rank] = x
            sent[rank] += x.numel() // NUM_ROWS
            barrier.wait()
            gathered = torch.stack(offers)
            barrier.wait()
            return gathered

        own, sampler = share(VOCAB_SIZE, rank, NUM_RANKS), new_sampler()
        split = SplitSampler(sampler, SimpleNamespace(all_gather=all_gather), own)
        drawn = split.sample(logits[:, own.start : own.stop], sampling).token_ids
        return drawn.tolist(), sampler.last_token_ids.tolist()

    with ThreadPoolExecutor(NUM_RANKS) as pool:
        return list(pool.map(draw, range(NUM_RANKS))), sent


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stages", [SamplingStages(0), SamplingStages.NOISE, SamplingStages.BIAS])
def test_ties_and_one_ranks_bad_logits_mean_the_same_to_all(stages, dtype):
    logits = torch.randn(NUM_ROWS, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    logits[0, -1], logits[1, 5], logits[2] = math.nan, math.inf, -math.inf
    logits[3, :-1], logits[4, [5, 9]] = -math.inf, 50
    rows = torch.arange(NUM_ROWS, dtype=torch.int32)
    unused = dict.fromkeys((field.name for field in fields(Sampling)), torch.zeros_like(rows))
    used = {
        "stages": stages,
        "rows": rows,
        "targets": torch.full_like(rows, -1),
        "key0": 2**31 - 1 - rows,
        "key1": rows,
        "temperature": rows % 4 * 0.7,
        "min_p": rows % 3 * 0.2,
    }
    sampling, whole = Sampling(**unused | used), new_sampler()
    expected = whole.sample(logits.to(dtype), sampling).token_ids.tolist()
    assert expected[:5] == [NO_TOKEN] * 3 + [VOCAB_SIZE - 1, 5]
    state = whole.last_token_ids.tolist()
    drawn, numbers_a_row = draw_on_ranks(logits.to(dtype), sampling)
    assert drawn == [(expected, state)] * NUM_RANKS
    widest_run = -(-VOCAB_SIZE // NUM_RANKS)
    assert numbers_a_row == [widest_run if stages == SamplingStages.BIAS else 3] * NUM_RANKS
