"""The scan token by token, and the steps of it that chunks take too."""

import triton
import triton.language as tl

from ferrule.backend import SPARE_SLOT

from .chain import start_next, wait_for_inputs
from .layers import of_layer
from .runs import sequence_at

SHORTEST_PROMPT = tl.constexpr(6)
_SPARE_SLOT = tl.constexpr(SPARE_SLOT)


@triton.jit(do_not_specialize=["table", "takes_all"])
def scan_tokens(
    x,
    dts,
    betas,
    rates,
    dt_bias,
    skip,
    states,
    slot_stride,
    table,
    out,
    takes_all,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_AT: tl.constexpr,
    KEY_AT: tl.constexpr,
    VALUE_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    LAYERS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """It leaves the prompts, unless it `takes_all`. It does not write the spare slot."""
    start_next(CHAINED)
    start, stop, read, write = sequence_at(table, tl.program_id(2))
    wait_for_inputs(CHAINED)
    if (start == stop) | ((stop - start >= SHORTEST_PROMPT) & (takes_all == 0)):
        return

    block = tl.program_id(0)
    if LAYERS > 1:
        layer, block = block // tl.cdiv(VALUE_DIM, BLOCK_V), block % tl.cdiv(VALUE_DIM, BLOCK_V)
        x, dts, out = of_layer(x, layer), of_layer(dts, layer), of_layer(out, layer)
        rates, dt_bias = of_layer(rates, layer), of_layer(dt_bias, layer)
        states = of_layer(states, layer)
        if betas is not None:
            betas = of_layer(betas, layer)
        if skip is not None:
            skip = of_layer(skip, layer)
    head, channels = tl.program_id(1), tl.arange(0, BLOCK_K)
    columns = block * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    is_channel, is_column = channels < KEY_DIM, columns < VALUE_DIM
    is_state = is_channel[:, None] & is_column
    cells = state_cells(states, slot_stride, read, channels[:, None], columns, KEY_DIM, VALUE_DIM)
    state = tl.load(cells, is_state & (read >= 0), 0.0)
    key_at, value_at = head // GROUP_SIZE * KEY_DIM + channels, head * VALUE_DIM + columns
    parts = x + QUERY_AT + key_at, x + KEY_AT + key_at, x + VALUE_AT + value_at
    sources = parts, is_channel, is_column, dts
    rate, shift = tl.load(rates + head), tl.load(dt_bias + head)
    skipped = None if skip is None else tl.load(skip + head)

    coming = _load_token(sources, betas, start.to(tl.int64), STRIDE, DT_STRIDE, BETA_STRIDE)
    for token in range(start.to(tl.int64), stop):
        query, key, value, gates = coming
        coming = _load_token(
            sources, betas, tl.minimum(token + 1, stop - 1), STRIDE, DT_STRIDE, BETA_STRIDE
        )
        query, key, value = query.to(tl.float32), key.to(tl.float32), value.to(tl.float32)
        log_decay, gain = open_gates(gates, rate, shift, betas is not None)
        state *= tl.exp(log_decay)
        miss, query_scale = value, 1.0
        if betas is not None:
            query_scale = to_unit_length(query, 0) * KEY_DIM**-0.5
            key_scale = to_unit_length(key, 0)
            miss -= key_scale * tl.sum(state * key[:, None], 0)[None, :]
            gain *= key_scale
        state += key[:, None] * (gain * miss)
        y = query_scale * tl.sum(state * query[:, None], 0)[None, :]
        if skip is not None:
            y += skipped * value
        tl.store(out + token * (NUM_HEADS * VALUE_DIM) + value_at, y, is_column)

    tl.debug_barrier()  # the state may be overwritten in place, and other threads read it
    cells = state_cells(states, slot_stride, write, channels[:, None], columns, KEY_DIM, VALUE_DIM)
    tl.store(cells, state, is_state & (write != _SPARE_SLOT))


@triton.jit
def _load_token(
    sources, betas, token, STRIDE: tl.constexpr, DT_STRIDE: tl.constexpr, BETA_STRIDE: tl.constexpr
):
    """A round ahead, since the rounds cannot overlap."""
    parts, is_channel, is_column, dts = sources
    query = tl.load(parts[0] + token * STRIDE, is_channel, 0.0)
    key = tl.load(parts[1] + token * STRIDE, is_channel, 0.0)
    value = tl.load(parts[2] + token * STRIDE, is_column, 0.0)
    return query, key, value, load_gates(dts, betas, token, DT_STRIDE, BETA_STRIDE)


@triton.jit
def state_cells(
    states, slot_stride, slot, channels, columns, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
):
    """Of the program's head, in that slot."""
    cells = states + (tl.program_id(1) * KEY_DIM + channels) * VALUE_DIM + columns
    return cells + slot.to(tl.int64) * slot_stride


@triton.jit
def load_gates(dts, betas, tokens, DT_STRIDE: tl.constexpr, BETA_STRIDE: tl.constexpr):
    """What the decays and the gains are made from. With no `betas`, both are from `dts`."""
    dt = tl.load(dts + tokens * DT_STRIDE + tl.program_id(1))
    return dt, dt if betas is None else tl.load(betas + tokens * BETA_STRIDE + tl.program_id(1))


@triton.jit
def open_gates(gates, rate, dt_bias, HAS_DELTA: tl.constexpr):
    """The logarithm of each token's decay, and the gain of its change."""
    dt = _softplus(gates[0].to(tl.float32) + dt_bias)
    gain = tl.sigmoid(gates[1].to(tl.float32)) if HAS_DELTA else dt
    return rate * dt, gain


@triton.jit
def to_unit_length(x, AXIS: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, AXIS) + 1e-6)


@triton.jit
def _softplus(x):
    """The series serves where the logarithm would lose a small term beside 1."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-1 / 2 + small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))
