"""Attention, composed of ONNX's operators. In an export it is one node."""

from onnx.parser import parse_function

_HEADER = '<domain: "ferrule", opset_import: ["": 23]>'
_ATTENTION_HEAD = """<heads, group, row_shape, scale, cap, window>
(query, cache, positions, slots, runs, num_runs) => (result) {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    rest = Constant <value_ints = [-1]> ()
    origin = Constant <value = int32 {0}> ()
    unit = Constant <value = int32 {1}> ()
    reach = Constant <value_int: int = @window> ()
    window = Cast <to = 6> (reach)
    group = Constant <value_int: int = @group> ()
    rows_per_token = Cast <to = 6> (group)
    row_shape = Constant <value_ints: ints = @row_shape> ()
    rows = Reshape (cache, row_shape)"""

# Run `i` is two corners of a rectangle in `slots`, and the bounds of its sequences' tokens.
_RUN = """bounds = Gather (runs, i)
    corner, far_corner, tokens = Split <num_outputs = 3> (bounds)
    query_rows = Mul (tokens, rows_per_token)
    first, stop = Split <num_outputs = 2> (query_rows)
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
    is_near = Less (distance, window)
    mask = And (is_past, is_near)
    heads = Attention <q_num_heads: int = @heads, kv_num_heads: int = @heads,
        scale: float = @scale, softcap: float = @cap> (q, k, v, mask)"""

_PAGED_ATTENTION = f"""PagedAttention {_ATTENTION_HEAD}
    nothing = Slice (query, zero, zero)
    count = Cast <to = 7> (num_runs)
    real = Loop (count, , nothing) <body = run (int64 i, bool go, done) => (bool on, more) {{
        on = Identity (go) {_RUN}
        flat = Reshape (heads, row_shape)
        more = Concat <axis = 0> (done, flat) }}>
    padded = Concat <axis = 0> (real, query)
    num_tokens = Shape <end = 1> (query)
    result = Slice (padded, zero, num_tokens) }}"""

# With no loop, the runtime works out the rows and the mask once for all layers.
_ONE_TOKEN = f"""OneToken {_ATTENTION_HEAD}
    i = Identity (origin) {_RUN}
    result = Reshape (heads, row_shape) }}"""

FUNCTIONS = [parse_function(_HEADER + text) for text in (_PAGED_ATTENTION, _ONE_TOKEN)]
