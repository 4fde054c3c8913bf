"""Kernels that are composed of ONNX's operators. In an export each is one node."""

from typing import Any

import onnx
import torch
from torch import Tensor

_HEADER = '<domain: "ferrule", opset_import: ["": 23]>'

_ROTARY = """Rotary <heads, dim> (x, table, rows) => (y) {
    zero = Constant <value_ints = [0]> ()
    batch_rows = Unsqueeze (rows, zero)
    angles = Gather (table, batch_rows)
    cos, sin = Split <axis = 2, num_outputs = 2> (angles)
    batch = Unsqueeze (x, zero)
    rotated = RotaryEmbedding <num_heads: int = @heads, rotary_embedding_dim: int = @dim>
        (batch, cos, sin)
    y = Squeeze (rotated, zero)
}"""

# A run is two corners of a rectangle in `slots`, and the bounds of its sequences' tokens.
_PAGED_ATTENTION = """PagedAttention <heads, kv_heads, kv_shape, scale, cap, window>
(query, cache, positions, slots, runs, num_runs) => (result) {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    rest = Constant <value_ints = [-1]> ()
    origin = Constant <value = int32 {0}> ()
    unit = Constant <value = int32 {1}> ()
    reach = Constant <value_int: int = @window> ()
    limit = Cast <to = 6> (reach)
    kv_shape = Constant <value_ints: ints = @kv_shape> ()
    rows = Reshape (cache, kv_shape)
    width = Shape <start = 1> (query)
    row_shape = Concat <axis = 0> (rest, width)
    nothing = Slice (query, zero, zero)
    count = Cast <to = 7> (num_runs)
    real = Loop (count, , nothing) <body = run (int64 i, bool go, done) => (bool on, more) {
        on = Identity (go)
        bounds = Gather (runs, i)
        corner, far_corner, tokens = Split <num_outputs = 3> (bounds)
        first, stop = Split <num_outputs = 2> (tokens)
        own_slots = Slice (slots, corner, far_corner)
        key_rows = Add (own_slots, own_slots)
        value_rows = Add (key_rows, unit)
        k = Gather (rows, key_rows)
        v = Gather (rows, value_rows)
        num_seqs = Shape <end = 1> (own_slots)
        query_shape = Concat <axis = 0> (num_seqs, row_shape)
        own_queries = Slice (query, first, stop)
        q = Reshape (own_queries, query_shape)
        mask_shape = Concat <axis = 0> (num_seqs, one, rest, one)
        own_positions = Slice (positions, first, stop)
        query_positions = Reshape (own_positions, mask_shape)
        length = Gather (far_corner, unit)
        key_positions = Range (origin, length, unit)
        distance = Sub (query_positions, key_positions)
        is_past = GreaterOrEqual (distance, origin)
        is_near = Less (distance, limit)
        mask = And (is_past, is_near)
        heads = Attention <q_num_heads: int = @heads, kv_num_heads: int = @kv_heads,
            scale: float = @scale, softcap: float = @cap> (q, k, v, mask)
        flat = Reshape (heads, row_shape)
        more = Concat <axis = 0> (done, flat)
    }>
    padded = Concat <axis = 0> (real, query)
    num_tokens = Shape <end = 1> (query)
    result = Slice (padded, zero, num_tokens)
}"""

FUNCTIONS = [onnx.parser.parse_function(_HEADER + text) for text in (_ROTARY, _PAGED_ATTENTION)]


def call(name: str, x: Tensor, *others: Tensor, **attributes: Any) -> Tensor:
    """One of `FUNCTIONS`, whose result is like its first input."""
    like: Any = {"dtype": x.dtype, "shape": x.shape}
    return torch.onnx.ops.symbolic(f"ferrule::{name}", (x, *others), attributes, version=1, **like)
