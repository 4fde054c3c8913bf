"""The gated delta rule and Mamba 2's scan, which is the same without the delta.

A program keeps some columns of one head's state in registers, from a sequence's start to its stop.
A decode updates it directly. A prompt goes by chunks, in each of which matmuls do the work.
"""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Batch, GatedDelta, SSMScan

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs
from .convolution import sequence_of

_CHUNK_LEVELS = tl.constexpr(4)
_CHUNK = tl.constexpr(16)
_COLUMNS = 32  # of a state, for one program


def scan(
    launch: Launcher,
    op: GatedDelta | SSMScan,
    deterministic: bool,
    batch: Batch,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    beta: Tensor | None = None,
) -> Tensor:
    """The inputs may be columns of wider tensors. Padding gets anything.

    If `deterministic`, prompts too go token by token, so that no sum depends on a chunk's end.
    """
    spec, bucket, out = op.spec, batch.bucket, x.new_empty(len(x), op.spec.value_width)
    keys, values = spec.key_width, spec.value_width
    query_at, key_at, value_at = (values + keys, values, 0) if beta is None else (0, keys, 2 * keys)

    def run(*, in_chunks: bool) -> None:
        launch(
            _scan,
            (bucket.num_seqs, spec.num_heads, cdiv(spec.value_dim, _COLUMNS)),
            *(x, dt, beta, op.rates, op.dt_bias, op.skip if beta is None else None),
            *(states, batch.state_table, out),
            NUM_HEADS=spec.num_heads,
            GROUP_SIZE=spec.num_heads // spec.num_key_heads,
            KEY_DIM=spec.key_dim,
            VALUE_DIM=spec.value_dim,
            QUERY_AT=query_at,
            KEY_AT=key_at,
            VALUE_AT=value_at,
            STRIDE=x.stride(0),
            DT_STRIDE=dt.stride(0),
            BETA_STRIDE=0 if beta is None else beta.stride(0),
            BLOCK_K=max(power_of_two(spec.key_dim), 16),
            BLOCK_V=_COLUMNS,
            IN_CHUNKS=in_chunks,
            TAKES_ALL=deterministic,
            num_stages=1,
        )

    run(in_chunks=False)
    if bucket.max_query_len > 1 and not deterministic:
        run(in_chunks=True)
    return out


@triton.jit(do_not_specialize=["table"])
def _scan(
    x,
    dts,
    betas,
    rates,
    dt_bias,
    skip,
    states,
    table,
    out,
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
    IN_CHUNKS: tl.constexpr,
    TAKES_ALL: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """It takes the prompts if `IN_CHUNKS`, and otherwise the decodes, unless it `TAKES_ALL`."""
    BLOCK_T: tl.constexpr = _CHUNK if IN_CHUNKS else 1
    IS_DELTA: tl.constexpr = betas is not None
    start_next(CHAINED)
    start, stop, read, write = sequence_of(table)
    wait_for_inputs(CHAINED)
    if IN_CHUNKS:
        is_own = stop - start > 1
    elif TAKES_ALL:
        is_own = stop - start > 0
    else:
        is_own = stop - start == 1
    if not is_own:
        return

    head, channels = tl.program_id(1), tl.arange(0, BLOCK_K)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    is_state = (channels[:, None] < KEY_DIM) & (columns < VALUE_DIM)
    cells = states + (head * KEY_DIM + channels[:, None]) * VALUE_DIM + columns
    SLOT_SIZE: tl.constexpr = NUM_HEADS * KEY_DIM * VALUE_DIM
    state = tl.load(cells + read.to(tl.int64) * SLOT_SIZE, is_state & (read >= 0), 0.0)
    rate, shift = tl.load(rates + head), tl.load(dt_bias + head)
    key_at, value_at = head // GROUP_SIZE * KEY_DIM + channels[None, :], head * VALUE_DIM + columns

    for first in range(start, stop, BLOCK_T):
        tokens = (first + tl.arange(0, BLOCK_T)).to(tl.int64)
        is_token, rows = tokens < stop, x + tokens[:, None] * STRIDE
        is_key = is_token[:, None] & (channels[None, :] < KEY_DIM)
        is_value = is_token[:, None] & (columns < VALUE_DIM)
        query = tl.load(rows + QUERY_AT + key_at, is_key, 0.0).to(tl.float32)
        key = tl.load(rows + KEY_AT + key_at, is_key, 0.0).to(tl.float32)
        value = tl.load(rows + VALUE_AT + value_at, is_value, 0.0).to(tl.float32)
        dt = tl.load(dts + tokens * DT_STRIDE + head, is_token, 0.0).to(tl.float32)
        dt = tl.where(is_token, _softplus(dt + shift), 0.0)
        if IS_DELTA:
            query, key = _unit_length(query) * KEY_DIM**-0.5, _unit_length(key)
            beta = tl.load(betas + tokens * BETA_STRIDE + head, is_token, 0.0)
            gain = tl.sigmoid(beta.to(tl.float32))
        else:
            gain = dt
        if IN_CHUNKS:
            state, y = _chunk(state, query, key, value, rate * dt, gain, x, IS_DELTA)
        else:
            state, y = _step(state, query, key, value, rate * dt, gain, IS_DELTA)
        if skip is not None:
            y += tl.load(skip + head) * value
        tl.store(out + tokens[:, None] * (NUM_HEADS * VALUE_DIM) + value_at, y, is_value)

    tl.debug_barrier()  # the state may be overwritten in place, and other threads read it
    tl.store(cells + write.to(tl.int64) * SLOT_SIZE, state, is_state)


@triton.jit
def _step(state, query, key, value, log_decay, gain, IS_DELTA: tl.constexpr):
    """The state after one token, and its answer."""
    keys = tl.sum(key, 0)[:, None]
    state *= tl.exp(tl.sum(log_decay, 0))
    if IS_DELTA:
        value -= tl.sum(state * keys, 0)[None, :]
    state += keys * (tl.sum(gain, 0) * value)
    return state, tl.sum(state * tl.sum(query, 0)[:, None], 0)[None, :]


@triton.jit
def _chunk(state, query, key, value, log_decay, gain, x, IS_DELTA: tl.constexpr):
    """The state after a chunk, and its answers. Matmuls round their inputs to the dtype of `x`.

    Each token adds its key times a change to the state. Under the delta rule a change depends on
    those before it, which makes a triangular system.
    """
    later, earlier = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    so_far, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
    between = tl.exp(tl.where(later >= earlier, so_far[:, None] - so_far[None, :], -float("inf")))
    from_start, to_end = tl.exp(so_far)[:, None], tl.exp(tl.minimum(whole - so_far, 0.0))[:, None]
    if IS_DELTA:
        overlaps = tl.where(later > earlier, gain[:, None] * between * _dot(key, key.T, x), 0.0)
        misses = gain[:, None] * (value - from_start * _dot(key, state, x))
        changes = tl.dot(_inverse(overlaps), misses, input_precision="ieee")
    else:
        changes = gain[:, None] * value
    scores = between * _dot(query, key.T, x)
    y = from_start * _dot(query, state, x) + _dot(scores, changes, x)
    return tl.exp(whole) * state + _dot((to_end * changes).T, key, x).T, y


@triton.jit
def _inverse(lower):
    """Of the identity plus a strictly lower triangle, from diagonal blocks that double in size."""
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in range(1, _CHUNK_LEVELS):  # unrolled, it runs out of registers
        corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        half = tl.dot(inverse, corners, input_precision="ieee")
        inverse -= tl.dot(half, inverse, input_precision="ieee")
    return inverse


@triton.jit
def _dot(a, b, like):
    return tl.dot(a.to(like.dtype.element_ty), b.to(like.dtype.element_ty), input_precision="ieee")


@triton.jit
def _unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _softplus(x):
    """The series serves where the logarithm would lose a small term beside 1."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-1 / 2 + small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))
