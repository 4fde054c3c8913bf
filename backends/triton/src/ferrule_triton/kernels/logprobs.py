"""Logprobs, ranks and the likeliest tokens, for the rows that ask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..chip import Launcher, cdiv, power_of_two
from .chain import wait_for_inputs
from .sampling import CHUNK

_LAST = tl.constexpr(-(2**63))  # a key below every token's


def score(
    launch: Launcher,
    logits: Tensor,
    token_ids: Tensor,
    num_logprobs: Tensor,
    top_ids: Tensor,
    top_logprobs: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the logprobs and ranks of `token_ids`, and fills as much of the rest as is asked."""
    num_seqs, vocab_size = logits.shape
    logprobs, ranks = torch.empty_like(token_ids, dtype=torch.float32), torch.empty_like(token_ids)
    chunk = min(CHUNK, power_of_two(vocab_size))
    launch(
        _score,
        (num_seqs,),
        logits,
        token_ids,
        num_logprobs,
        logprobs,
        ranks,
        top_ids,
        top_logprobs,
        MAX_LOGPROBS=top_ids.shape[1],
        VOCAB=vocab_size,
        CHUNK=chunk,
        BLOCK_CHUNKS=power_of_two(cdiv(vocab_size, chunk)),
        num_warps=8,
    )
    return logprobs, ranks


@triton.jit(do_not_specialize=["num_logprobs"])
def _score(
    logits,
    token_ids,
    num_logprobs,
    logprobs,
    ranks,
    top_ids,
    top_logprobs,
    MAX_LOGPROBS: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    seq = tl.program_id(0).to(tl.int64)
    num_wanted = tl.minimum(tl.load(num_logprobs + seq), MAX_LOGPROBS)
    wait_for_inputs(CHAINED)
    if num_wanted < 0:
        return

    logits += seq * VOCAB
    chosen = tl.load(logits + tl.maximum(tl.load(token_ids + seq), 0)).to(tl.float32)
    chunks = tl.arange(0, BLOCK_CHUNKS)
    leaders = tl.full((BLOCK_CHUNKS,), _LAST, tl.int64)  # each chunk's best key not yet reported
    peak, masses = tl.full((), -3e38, tl.float32), tl.zeros((CHUNK,), tl.float32)
    num_likelier = tl.zeros((CHUNK,), tl.int32)
    for chunk in tl.range(0, (VOCAB + CHUNK - 1) // CHUNK, num_stages=3):
        x, keys = _read(logits, chunk, VOCAB, CHUNK)
        leader = tl.max(keys)
        leaders = tl.where(chunks == chunk, leader, leaders)
        new_peak = tl.maximum(peak, _logit(leader))
        masses, peak = masses * tl.exp(peak - new_peak) + tl.exp(x - new_peak), new_peak
        num_likelier += (x > chosen).to(tl.int32)
    log_mass = tl.log(tl.sum(masses))
    tl.store(logprobs + seq, chosen - peak - log_mass)
    tl.store(ranks + seq, tl.sum(num_likelier) + 1)

    for place in range(num_wanted):
        key = tl.max(leaders)
        token = 0x7FFFFFFF - key.to(tl.int32)
        tl.store(top_ids + seq * MAX_LOGPROBS + place, token)
        tl.store(top_logprobs + seq * MAX_LOGPROBS + place, _logit(key) - peak - log_mass)
        _, others = _read(logits, token // CHUNK, VOCAB, CHUNK)
        runner_up = tl.max(tl.where(others < key, others, _LAST))
        leaders = tl.where(chunks == token // CHUNK, runner_up, leaders)


@triton.jit
def _read(logits, chunk, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """A chunk's logits, and integer keys that sort as they do, the lower id first among equals."""
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + ids, ids < VOCAB, other=float("-inf")).to(tl.float32)
    keys = _ordered(x.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | (0x7FFFFFFF - ids)
    return x, tl.where(ids < VOCAB, keys, _LAST)


@triton.jit
def _logit(key):
    return _ordered((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """Between a float's bits and an integer in the same order, either way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
