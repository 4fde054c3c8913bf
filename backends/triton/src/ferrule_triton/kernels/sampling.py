"""The core's sampling rule in two kernels, with no sort.

The first holds a race in each chunk of a row: the largest `logit / temperature + noise` wins. The
second takes the best of those winners, and counts the tokens and the mass that beat it. If top-k,
top-p or min-p shut it out, they shut out every token that is no likelier too, so the race goes on
among the rest. The first winner to pass is the one that the rule samples.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import NO_TOKEN, Sampling

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs

CHUNK = 4096
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INF = tl.constexpr(float("inf"))
_WEIGHTLESS = tl.constexpr(-40.0)  # a token this far below the best adds nothing to a float32 mass

_PENALTIES = ["has_penalties", "repetition_penalty", "frequency_penalty", "presence_penalty"]
_RACE_FIELDS = ["rows", "has_bias", *_PENALTIES, "temperature", "key0", "key1"]
_SAMPLE_FIELDS = [*_RACE_FIELDS, "targets", "top_k", "top_p", "min_p"]


def resolve(launch: Launcher, token_ids: Tensor, last_token_ids: Tensor) -> Tensor:
    """In place."""
    size = len(token_ids)
    launch(_resolve, (cdiv(size, 512),), token_ids, last_token_ids, size, BLOCK=512)
    return token_ids


def unmask(launch: Launcher, rows: Tensor, masks: Tensor, bias: Tensor) -> None:
    """Write the bias that each mask of bits stands for."""
    vocab_size = bias.shape[1]
    grid = len(rows), cdiv(vocab_size, CHUNK)
    launch(_unmask, grid, rows, masks, bias, VOCAB=vocab_size, CHUNK=CHUNK)


def sample(
    launch: Launcher,
    logits: Tensor,
    sampling: Sampling,
    bias: Tensor,
    history: Tensor,
    last_token_ids: Tensor,
) -> Tensor:
    """Each row's token, which is also recorded in `history` and `last_token_ids`."""
    num_seqs, vocab_size = logits.shape
    chunk = min(CHUNK, power_of_two(vocab_size))
    num_chunks = cdiv(vocab_size, chunk)
    races = logits.new_empty((num_seqs, num_chunks, 4), dtype=torch.float32)
    token_ids = logits.new_empty(num_seqs, dtype=torch.int32)
    shared = logits, bias, history, races
    sizes = {"VOCAB": vocab_size, "CHUNK": chunk, "num_warps": 8}
    fields = [getattr(sampling, name) for name in _SAMPLE_FIELDS]
    launch(_race, (num_seqs, num_chunks), *shared, *fields[: len(_RACE_FIELDS)], **sizes)
    launch(
        _sample,
        (num_seqs,),
        *shared,
        *fields,
        last_token_ids,
        token_ids,
        BLOCK_CHUNKS=power_of_two(num_chunks),
        **sizes,
    )
    return token_ids


@triton.jit(do_not_specialize=["token_ids", "size"])
def _resolve(token_ids, last_token_ids, size, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(CHAINED)
    ids = tl.load(token_ids + at, at < size, other=0)
    tl.store(token_ids + at, tl.load(last_token_ids - 1 - ids, ids < 0), ids < 0)


@triton.jit
def _unmask(rows, masks, bias, VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHAINED: tl.constexpr):
    index, ids = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    wait_for_inputs(CHAINED)
    bits = tl.load(masks + index * tl.cdiv(VOCAB, 8) + ids // 8, ids < VOCAB).to(tl.int32)
    values = tl.where(bits >> ids % 8 & 1 == 1, 0.0, -_INF)
    tl.store(bias + tl.load(rows + index).to(tl.int64) * VOCAB + ids, values, ids < VOCAB)


@triton.jit(do_not_specialize=_RACE_FIELDS)
def _race(
    logits,
    bias,
    history,
    races,
    rows,
    has_bias,
    has_penalties,
    repetition_penalty,
    frequency_penalty,
    presence_penalty,
    temperature,
    key0,
    key1,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Writes the chunk's top score, and its winner's lead over that, score and id."""
    start_next(CHAINED)
    seq = tl.program_id(0)
    penalties = has_penalties, repetition_penalty, frequency_penalty, presence_penalty
    row = _open_row(logits, bias, history, rows, has_bias, penalties, VOCAB)
    heat, keys = tl.load(temperature + seq), (tl.load(key0 + seq), tl.load(key1 + seq))
    wait_for_inputs(CHAINED)

    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    scores = _scores(row, ids, VOCAB)
    top = tl.max(scores)
    x = (scores - tl.where(top == -_INF, 0.0, top)) * _sharpness(heat)
    if heat > 0:
        x += _noise(ids, keys)
    lead, winner = _best(x, ids)
    race = races + (seq * tl.num_programs(1) + tl.program_id(1)) * 4
    tl.store(race, top)
    tl.store(race + 1, lead)
    tl.store(race + 2, tl.max(tl.where(ids == winner, scores, -_INF)))
    tl.store(race + 3, winner.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=_SAMPLE_FIELDS)
def _sample(
    logits,
    bias,
    history,
    races,
    rows,
    has_bias,
    has_penalties,
    repetition_penalty,
    frequency_penalty,
    presence_penalty,
    temperature,
    key0,
    key1,
    targets,
    top_k,
    top_p,
    min_p,
    last_token_ids,
    token_ids,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    NUM_CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    start_next(CHAINED)
    seq = tl.program_id(0)
    penalties = has_penalties, repetition_penalty, frequency_penalty, presence_penalty
    row = _open_row(logits, bias, history, rows, has_bias, penalties, VOCAB)
    heat, keys = tl.load(temperature + seq), (tl.load(key0 + seq), tl.load(key1 + seq))
    k, p, least = tl.load(top_k + seq), tl.load(top_p + seq), tl.log(tl.load(min_p + seq))
    target, state = tl.load(targets + seq), tl.load(rows + seq).to(tl.int64)
    wait_for_inputs(CHAINED)

    chunks = tl.arange(0, BLOCK_CHUNKS)
    race, is_chunk = races + (seq * NUM_CHUNKS + chunks) * 4, chunks < NUM_CHUNKS
    tops = tl.load(race, is_chunk, other=-_INF)
    top, sharpness = tl.max(tops), _sharpness(heat)
    is_sound = tl.abs(top) < _INF
    # From here on a token's `x` is its log-odds against the best.
    tops = (tops - top) * sharpness
    if (k > 0) & (k <= NUM_CHUNKS):  # top-k keeps nothing that the tops of k chunks beat
        ranks = tl.sum((tops[None, :] > tops[:, None]).to(tl.int32), 1)
        least = tl.maximum(least, tl.min(tl.where(ranks < k, tops, _INF)))
    leads = tl.where(tops < least, -_INF, tl.load(race + 1, is_chunk, other=-_INF) + tops)
    xs = (tl.load(race + 2, is_chunk, other=-_INF) - top) * sharpness
    winners = tl.load(race + 3, is_chunk, other=0.0).to(tl.int32, bitcast=True)
    _, chunk = _best(leads, chunks)

    scaling, races = (top, sharpness, least), races + seq * NUM_CHUNKS * 4
    floor, kept_mass = tl.full((), -_INF, tl.float32), tl.full((), -1.0, tl.float32)
    is_open = is_sound & (heat > 0) & (target < 0) & ((k > 0) | (p < 1) | (least > -_INF))
    while is_open:
        x = tl.max(tl.where(chunks == chunk, xs, -_INF))
        if (x <= floor) | (x < least):  # this winner is out, so its chunk races again
            ids = chunk * CHUNK + tl.arange(0, CHUNK)
            odds = _log_odds(row, scaling, ids, VOCAB)
            lead, winner = _best(tl.where(odds > floor, odds + _noise(ids, keys), -_INF), ids)
            leads = tl.where(chunks == chunk, lead, leads)
            xs = tl.where(chunks == chunk, tl.max(tl.where(ids == winner, odds, -_INF)), xs)
            winners = tl.where(chunks == chunk, winner, winners)
            _, chunk = _best(leads, chunks)
        elif (x == 0) | ((k == 0) & (p == 1)):
            is_open = False
        else:
            count, mass, whole, _above, _below = _survey(row, races, scaling, x, k, VOCAB, CHUNK)
            is_open = tl.where(k > 0, count >= k, mass >= p * whole)
            if (k > 0) & (p < 1) & (is_open == 0):
                if kept_mass < 0:
                    kept_mass = _top_k_mass(row, races, scaling, k, VOCAB, CHUNK)
                is_open = mass >= p * kept_mass
            floor = x

    sampled = tl.where(is_sound, tl.sum(tl.where(chunks == chunk, winners, 0)), 0)
    token = tl.where(target < 0, sampled, target)
    tl.store(token_ids + seq, tl.where(is_sound, token, _NO_TOKEN))
    tl.store(last_token_ids + state, token)
    if tl.load(has_penalties + seq) != 0:
        tl.atomic_add(history + state * VOCAB + token, 2)


@triton.jit
def _open_row(logits, bias, history, rows, has_bias, penalties, VOCAB: tl.constexpr):
    """All that `_scores` needs of this program's row."""
    seq = tl.program_id(0)
    has_penalties, repetition, frequency, presence = penalties
    state = tl.load(rows + seq).to(tl.int64) * VOCAB
    return (
        logits + seq.to(tl.int64) * VOCAB,
        bias + state,
        history + state,
        tl.load(has_bias + seq),
        tl.load(has_penalties + seq),
        tl.load(repetition + seq),
        tl.load(frequency + seq),
        tl.load(presence + seq),
    )


@triton.jit
def _scores(row, ids, VOCAB: tl.constexpr):
    """Logits after bias and penalties. NaN becomes infinity, which a maximum cannot miss."""
    logits, bias, history, has_bias, has_penalties, repetition, frequency, presence = row
    x = tl.load(logits + ids, ids < VOCAB, other=-_INF).to(tl.float32)
    if has_bias != 0:
        x += tl.load(bias + ids, ids < VOCAB, other=0.0)
    if has_penalties != 0:
        seen = tl.load(history + ids, ids < VOCAB, other=0)
        counts = (seen >> 1).to(tl.float32)
        x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        x = tl.fma(-presence, tl.minimum(counts, 1.0), tl.fma(-frequency, counts, x))
    return tl.where(x == x, x, _INF)


@triton.jit
def _log_odds(row, scaling, ids, VOCAB: tl.constexpr):
    top, sharpness, least = scaling
    x = (_scores(row, ids, VOCAB) - top) * sharpness
    return tl.where(x >= least, x, -_INF)


@triton.jit
def _sharpness(temperature):
    return tl.where(temperature > 0, 1 / tl.minimum(tl.maximum(temperature, 1e-37), 1e37), 1.0)


@triton.jit
def _survey(row, races, scaling, level, k, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """The count and mass above `level`, the whole mass, and the values on either side of it.

    Under top-k the whole mass is of no use, so chunks with nothing above `level` are not read.
    """
    BLOCK: tl.constexpr = 2 * CHUNK
    top, sharpness, _ = scaling
    count = tl.zeros((BLOCK // 8,), tl.int32)
    mass, whole = tl.zeros((BLOCK // 8,), tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    above, below = mass + _INF, mass - _INF
    for first in range(0, VOCAB, BLOCK):
        best = tl.full((), _INF, tl.float32)
        if k > 0:
            race = races + first // CHUNK * 4
            best = tl.maximum(tl.load(race), tl.load(race + 4, first + CHUNK < VOCAB, -_INF))
            best = (best - top) * sharpness
        if best > level:
            ids = first + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
            x = _log_odds(row, scaling, ids, VOCAB)
            weights, is_above = tl.exp(x), x > level
            count += tl.sum(is_above.to(tl.int32), 1)
            mass += tl.sum(tl.where(is_above, weights, 0.0), 1)
            whole += tl.sum(weights, 1)
            above = tl.minimum(above, tl.min(tl.where(is_above, x, _INF), 1))
            below = tl.maximum(below, tl.max(tl.where(is_above, -_INF, x), 1))
        else:
            below = tl.maximum(below, best)
    return tl.sum(count), tl.sum(mass), tl.sum(whole), tl.min(above), tl.max(below)


@triton.jit
def _top_k_mass(row, races, scaling, k, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """Bisects for the k-th value. Both ends move to real values, so it ends in a few rounds."""
    lowest = tl.maximum(scaling[2] - 1, _WEIGHTLESS)
    low, high, kept_mass = lowest, tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle < high, middle, low)
        count, mass, _, above, below = _survey(row, races, scaling, middle, k, VOCAB, CHUNK)
        kept_mass = tl.where((count >= k) | (low == lowest), mass, kept_mass)
        low = tl.where(count >= k, above, low)
        high = tl.where(count > k, high, below)
    return kept_mass


@triton.jit
def _best(values, ids):
    """The largest value, and the lowest id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 0x7FFFFFFF))


@triton.jit
def _noise(ids, keys):
    """The core's `gumbel_noise`."""
    key0, key1 = keys
    bits = _mix(_mix((ids + key0).to(tl.uint32)) ^ key1.to(tl.uint32)) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # of -log1p(-u)
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
