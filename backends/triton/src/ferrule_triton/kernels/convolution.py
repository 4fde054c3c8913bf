"""The causal convolution. A program takes some channels of a run of one sequence's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Batch, CausalConv

from ..chip import Launcher, cdiv, power_of_two
from .activation import activated
from .chain import start_next, wait_for_inputs
from .layers import of_layer
from .runs import FEW_TOKENS, find_run, sequence_at

_DECODE_TILE, _DRAFT_TILE, _PROMPT_TILE = (1, 256), (4, 128), (16, 64)  # tokens and channels
_RUN = 256


def convolve(
    launch: Launcher, op: CausalConv, deterministic: bool, x: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    """`x` may be some columns of a wider tensor. Padding gets anything."""
    spec, bucket, out = op.spec, batch.bucket, x.new_empty(x.shape)
    tokens, channels = _PROMPT_TILE
    if not deterministic and (len(x) <= FEW_TOKENS or bucket.max_query_len <= _DRAFT_TILE[0]):
        tokens, channels = _DECODE_TILE if bucket.max_query_len == 1 else _DRAFT_TILE
    run = max(_RUN, spec.kernel_size)  # so that only a sequence's first run reads its state
    is_cut = bucket.max_query_len > run
    launch(
        _convolve,
        (bucket.num_seqs + is_cut * (len(x) // run), cdiv(spec.num_channels, channels)),
        x,
        op.weight,
        op.bias,
        states,
        states.stride(0),
        batch.state_table,
        is_cut * bucket.num_seqs,
        out,
        RUN=run,
        WIDTH=spec.num_channels,
        STRIDE=x.stride(0),
        REACH=spec.kernel_size - 1,
        ACTIVATION=spec.activation,
        BLOCK_T=tokens,
        BLOCK_C=channels,
        BLOCK_R=power_of_two(spec.kernel_size - 1),
        LAYERS=1,
        num_stages=1,
    )
    return out


@triton.jit(do_not_specialize=["table", "num_searched"])
def _convolve(
    x,
    weight,
    bias,
    states,
    slot_stride,
    table,
    num_searched,
    out,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    REACH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    LAYERS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """If `num_searched` is 0, each sequence is one run."""
    start_next(CHAINED)
    seq, offset, is_left_over = tl.program_id(0), 0, False
    if num_searched:
        seq, offset = find_run(table, num_searched, RUN, 1)
        seq, is_left_over = tl.minimum(seq, num_searched - 1), seq == num_searched
    start, stop, read, write = sequence_at(table, seq)
    wait_for_inputs(CHAINED)
    if is_left_over | (start == stop):
        return
    block = tl.program_id(1)
    if LAYERS > 1:
        layer, block = block // tl.cdiv(WIDTH, BLOCK_C), block % tl.cdiv(WIDTH, BLOCK_C)
        x, out = of_layer(x, layer), of_layer(out, layer)
        weight, states = of_layer(weight, layer), of_layer(states, layer)
        if bias is not None:
            bias = of_layer(bias, layer)
    channels = block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    is_channel, length = channels < WIDTH, stop - start
    inputs = x + start.to(tl.int64) * STRIDE + channels
    outputs = out + start.to(tl.int64) * WIDTH + channels
    history = states + read.to(tl.int64) * slot_stride + REACH * WIDTH + channels  # past its end

    end = tl.minimum(offset + RUN, length)
    past_state = tl.maximum(offset, tl.cdiv(REACH, BLOCK_T) * BLOCK_T)
    bounds = offset, tl.minimum(past_state, end), end
    for IS_PAST_STATE in tl.static_range(2):
        for first in range(bounds[IS_PAST_STATE], bounds[IS_PAST_STATE + 1], BLOCK_T):
            tokens = first + tl.arange(0, BLOCK_T)[:, None]
            mask, total = is_channel & (tokens < end), tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
            for TAP in tl.static_range(REACH + 1):
                at = tokens + (TAP - REACH)
                if IS_PAST_STATE:
                    values = tl.load(inputs + at.to(tl.int64) * STRIDE, mask, 0.0).to(tl.float32)
                else:
                    values = _inputs_at(at, mask, inputs, history, read, WIDTH, STRIDE)
                taps = tl.load(weight + TAP * WIDTH + channels, is_channel, 0.0)
                total = tl.fma(taps, values, total)
            if bias is not None:
                total += tl.load(bias + channels, is_channel, 0.0)
            tl.store(outputs + tokens.to(tl.int64) * WIDTH, activated(total, ACTIVATION), mask)

    rows = tl.arange(0, BLOCK_R)[:, None]
    is_kept = is_channel & (rows < REACH) & (offset == 0)
    last = _inputs_at(length - REACH + rows, is_kept, inputs, history, read, WIDTH, STRIDE)
    tl.debug_barrier()  # the state may be overwritten in place, and other threads read it
    tl.store(states + write.to(tl.int64) * slot_stride + rows * WIDTH + channels, last, is_kept)


@triton.jit
def _inputs_at(tokens, mask, inputs, history, read, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """Tokens count from the chunk's start, and those before it are in the state."""
    new = tl.load(inputs + tokens.to(tl.int64) * STRIDE, mask & (tokens >= 0), 0.0)
    old = tl.load(history + tokens.to(tl.int64) * WIDTH, mask & (tokens < 0) & (read >= 0), 0.0)
    return new.to(tl.float32) + old
