"""Which ops the native kernels take, alone or together."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from ferrule.backend import (
    Activation,
    Adapt,
    Add,
    AllGather,
    AllReduce,
    Attend,
    AttentionChain,
    CausalConv,
    Concat,
    Coverage,
    Elementwise,
    Embedding,
    ExpertMLP,
    Fields,
    Fusion,
    Gain,
    GatedDelta,
    Graph,
    JoinedLinear,
    LatentAttend,
    Linear,
    Mul,
    Node,
    Norm,
    Overlay,
    Rotary,
    Route,
    SelectRows,
    Split,
    SSMScan,
)

from . import _native, pooling
from .attention import add_attention, add_latent_attention
from .builder import Builder, Kernel
from .packer import floats, floats_or_none, joined_bias, pack_norm

_ACTIVATIONS = _native.Activation.__members__.keys() - {"none"}
_ROUTINGS = _native.Routing.__members__.keys() - {"given"}

HANDLED = Coverage(
    {
        Activation: Fields("gated", activation=_ACTIVATIONS),
        Adapt: Fields("in_features", "out_features", "widths", "num_slots", "rank", "first_id"),
        AllGather: Fields("widths"),
        AllReduce: Fields("num_ranks"),
        Attend: Fields("num_heads", "scale", "cache", "group", "has_sinks"),
        CausalConv: Fields("num_channels", "kernel_size", activation={None, *_ACTIVATIONS}),
        Elementwise: Fields("constant", "gives_float32", function=_native.Function.__members__),
        Embedding: Fields("vocab_size", "hidden_size", "scale", "first_id"),
        ExpertMLP: Fields(
            *("num_experts", "num_active", "hidden_size", "inner_size", "gated"),
            *("limit", "alpha", "up_offset", "has_bias", "scales_input"),
            activation=_ACTIVATIONS,
        ),
        JoinedLinear: Fields("in_features", "out_features"),
        LatentAttend: Fields("num_heads", "scale", "cache", "group", "key_dim", "value_dim"),
        Linear: Fields("in_features", "out_features", "input_padding", "has_order"),
        Norm: Fields("size", "eps", "num_groups", kind=("rms", "layer")),
        Rotary: Fields("head_dim", "dim"),
        Route: Fields(
            *("num_active", "jitter", "has_bias", "num_groups", "num_active_groups", "has_scales"),
            routing=_ROUTINGS,
        ),
        Split: Fields("columns"),
        **dict.fromkeys(
            (GatedDelta, SSMScan), Fields("num_heads", "num_key_heads", "key_dim", "value_dim")
        ),
        **dict.fromkeys((Add, Concat, Gain, Mul, Overlay, SelectRows), Fields()),
        **pooling.FIELDS,
    }
)


def select_kernels(graph: Graph) -> Graph:
    """A kernel's inputs are its matrices alone: a program finds all indices in the `Batch`."""
    fusion = Fusion(graph, HANDLED)
    pooling.fuse_pooling(fusion)
    for node in fusion.open(Attend):
        _fuse_attention(fusion, node)
    for node in fusion.open(LatentAttend):
        index = list(fusion.state.values()).index(node.inputs[4])
        _fuse(fusion, "latent_attention", partial(_attend_latent, node.op, index), [node])
    for node in fusion.open(ExpertMLP):
        _fuse_experts(fusion, node)
    for node in fusion.open(Linear, JoinedLinear):
        _fuse_matmul(fusion, node)
    for node in fusion.open(Norm):
        _fuse_norm(fusion, node)
    for node in fusion.open(Embedding):
        by_position = node.inputs[0] is fusion.inputs.get("positions")
        _fuse(fusion, "embed", partial(_embed, node.op, by_position), [node])
    for node in fusion.open(Rotary):
        reads_rotary_rows = node.inputs[1] is fusion.inputs.get("rotary_rows")
        _fuse(fusion, "rotate", partial(_rotate, node.op, reads_rotary_rows), [node])
    states = [value for name, value in fusion.state.items() if name.startswith("state.")]
    for node in fusion.open(CausalConv):
        _fuse(
            fusion, "convolve", partial(_convolve, node.op, states.index(node.inputs[-2])), [node]
        )
    for node in fusion.open(GatedDelta, SSMScan):
        _fuse(fusion, "scan", partial(_scan, node.op, states.index(node.inputs[-2])), [node])
    for node in fusion.open(*_ALONE):
        if node.outputs[0].width:
            name, emit = _ALONE[type(node.op)]
            _fuse(fusion, name, partial(emit, node.op), [node])
    for node in fusion.open(AllGather, AllReduce):
        node.kernel = "collective"
    fusion.drop_unread()
    return fusion.graph()


def _fuse(
    fusion: Fusion,
    name: str,
    emit: Callable[[Builder, Node], None],
    nodes: list[Node],
    *inputs: Any,
) -> None:
    matrices = inputs or [value for value in nodes[0].inputs if value.width]
    fusion.fuse(name, Kernel(emit), nodes, matrices)


def _fuse_attention(fusion: Fusion, attend: Node) -> None:
    chain: AttentionChain = fusion.attention(attend, value_norm=True)
    index = list(fusion.state.values()).index(attend.inputs[3])
    reads_rotary_rows = chain.rotary_rows is fusion.inputs.get("rotary_rows", False)
    spec = attend.op.spec
    if attend.output is fusion.outputs.get("stored"):  # so each token need only see itself
        spec = replace(spec, cache=replace(spec.cache, window=1))

    def emit(b: Builder, node: Node) -> None:
        qkv, target = b.writable(chain.qkv), b.target(node.output)
        steps = chain.norms, chain.rotary, reads_rotary_rows
        add_attention(b.program, spec, index, qkv, target, *steps, attend.op.sinks)

    _fuse(fusion, "attention", emit, chain.nodes, chain.qkv)


def _fuse_experts(fusion: Fusion, experts: Node) -> None:
    (x, scores), op, spec = experts.inputs, experts.op, experts.op.spec
    nodes, router = [experts], partial(_native.Router, spec.num_active, _native.Routing.given)
    if (route := fusion.before(scores, Route)) and route.op.spec.num_active == spec.num_active:
        nodes, (scores,) = [route, experts], route.inputs
        router = partial(_router, route.op)  # a plan has no bias to read
    gating = math.inf if spec.limit is None else spec.limit, spec.alpha, spec.up_offset

    def emit(b: Builder, node: Node) -> None:
        b.program.experts(
            b.packer.take(op, "up", gated=spec.gated, count=spec.num_experts),
            b.packer.take(op, "down", count=spec.num_experts),
            b.source(x),
            b.target(node.output),
            scores=b.writable(scores),
            inner=b.scratch(spec.num_active * spec.inner_size),
            partial_sums=b.scratch(spec.num_active * spec.hidden_size),
            activation=_native.Activation[spec.activation],
            router=router(),
            up_bias=floats_or_none(op.up_bias),
            down_bias=floats_or_none(op.down_bias),
            gating=None if gating == (math.inf, 1, 0) else _native.Gating(*gating),
            scales_input=spec.scales_input,
        )

    _fuse(fusion, "experts", emit, nodes, x, scores)


def _fuse_matmul(fusion: Fusion, linear: Node) -> None:
    """With the norm before it, and after it either the activation or the residual's sum."""
    _, adapt, activation = projection = fusion.projection(linear)
    op, (x,), padding = linear.op, linear.inputs, linear.op.spec.input_padding
    parts = list(op.parts) if linear.is_a(JoinedLinear) else [op]
    norm = None if any(padding) or op.spec.has_order else fusion.before(x, Norm)
    if norm and norm.op.spec.size == x.width:
        (x,) = norm.inputs
    else:
        norm = None
    add = None if activation else fusion.after(projection.output, Add)
    residual = next((y for y in add.inputs if y is not projection.output), None) if add else None
    # A panel holds only one format, and an adapter's change comes before the activation.
    if activation and (adapt or (activation.op.spec.gated and len(parts) > 1)):
        activation = None

    def emit(b: Builder, node: Node) -> None:
        source = unpadded = b.source(x)
        if any(padding):
            b.program.pad(unpadded, padding[0], source := b.scratch(x.width + sum(padding)))
        if op.spec.has_order:
            b.program.reorder(unpadded, op.order, source := b.scratch(x.width))
        is_gated = bool(activation and activation.op.spec.gated)
        summand = b.source(residual) if residual else None
        b.program.matmul(
            [matrix for part in parts for matrix in b.packer.take(part, gated=is_gated)],
            source,
            target := b.target(node.output, over=None if residual is x else residual),
            bias=joined_bias(parts),
            norm=pack_norm(norm.op) if norm else None,
            activation=_native.Activation[activation.op.spec.activation if activation else "none"],
            residual=summand,
        )
        if adapt:
            _add_adapters(adapt.op, b, node, unpadded, target)

    nodes = [each for each in (norm, linear, adapt, activation, add if residual else None) if each]
    _fuse(fusion, "matmul", emit, nodes, x, *filter(None, [residual]))


def _fuse_norm(fusion: Fusion, norm: Node) -> None:
    """With any gate before it."""
    op, gating = norm.op, fusion.gating_before(norm.inputs[0])
    activation = _native.Activation[gating.activation if gating else "none"]

    def emit(b: Builder, node: Node) -> None:
        gates = b.source(node.inputs[1]) if gating else None
        b.program.norm(pack_norm(op), *_in_place(b, node), op.spec.num_groups, gates, activation)

    if gating:
        _fuse(fusion, "norm", emit, [*gating.nodes, norm], gating.factors, gating.gates)
    else:
        _fuse(fusion, "norm", emit, [norm])


def _add_adapters(op: Adapt, b: Builder, node: Node, source: int, target: int) -> None:
    spec, is_selected = op.spec, node.output.rows == "logits"
    low = b.scratch(len(spec.widths) * spec.rank)
    b.program.adapt(op.down, op.up, spec.widths, source, target, low, is_selected, spec.first_id)


def _embed(op: Embedding, by_position: bool, b: Builder, node: Node) -> None:
    (table,), spec = b.packer.take(op), op.spec
    b.program.embed(table, b.target(node.output), by_position, spec.scale, spec.first_id)


def _attend_latent(op: LatentAttend, index: int, b: Builder, node: Node) -> None:
    add_latent_attention(b, op, index, node.inputs, node.output)


def _convolve(op: CausalConv, index: int, b: Builder, node: Node) -> None:
    source, bias = b.source(node.inputs[0]), floats_or_none(op.bias)
    activation = _native.Activation[op.spec.activation or "none"]
    b.program.convolve(source, b.target(node.output), index, floats(op.weight), bias, activation)


def _scan(op: GatedDelta | SSMScan, index: int, b: Builder, node: Node) -> None:
    source, dt, *beta = map(b.source, node.inputs)
    b.program.scan(
        source,
        dt,
        b.target(node.output),
        index,
        **vars(op.spec),
        rates=floats(op.rates),
        dt_bias=floats(op.dt_bias),
        skip=floats(op.skip) if isinstance(op, SSMScan) else None,
        beta=beta[0] if beta else None,
    )


def _in_place(b: Builder, node: Node) -> tuple[int, int]:
    """The buffers of the first input and of the output, which are one if they can be."""
    return b.source(node.inputs[0]), b.target(node.output, over=node.inputs[0])


def _updated(b: Builder, node: Node) -> int:
    """The output's buffer, holding the first input."""
    source, target = _in_place(b, node)
    if source != target:
        b.program.copy(source, 0, node.output.width, target, 0)
    return target


def _adapt(op: Adapt, b: Builder, node: Node) -> None:
    x = b.source(node.inputs[-1])  # an embedding's has none, and ignores it
    _add_adapters(op, b, node, x, _updated(b, node))


def _add(op: Add, b: Builder, node: Node) -> None:
    term, (source, target) = b.source(node.inputs[1]), _in_place(b, node)
    b.program.add(term, source, target)


def _multiply(op: Mul, b: Builder, node: Node) -> None:
    factors, (source, target) = b.source(node.inputs[1]), _in_place(b, node)
    b.program.multiply(source, factors, target)


def _gain(op: Gain, b: Builder, node: Node) -> None:
    b.program.gain(floats(op.weight), *_in_place(b, node))


def _activate(op: Activation, b: Builder, node: Node) -> None:
    b.program.gate(_native.Activation[op.spec.activation], *_in_place(b, node))


def _map(op: Elementwise, b: Builder, node: Node) -> None:
    b.program.map(_native.Function[op.spec.function], op.spec.constant, *_in_place(b, node))


def _rotate(op: Rotary, reads_rotary_rows: bool, b: Builder, node: Node) -> None:
    b.program.rotate(op.cos_sin.numpy(), reads_rotary_rows, op.spec.head_dim, _updated(b, node))


def _route(op: Route, b: Builder, node: Node) -> None:
    b.program.route(_router(op), _updated(b, node))


def _router(op: Route) -> _native.Router:
    spec, bias, scales = op.spec, floats_or_none(op.bias), floats_or_none(op.scales)
    groups = spec.num_groups, spec.num_active_groups
    return _native.Router(
        spec.num_active, _native.Routing[spec.routing], spec.jitter, bias, *groups, scales
    )


def _overlay(op: Overlay, b: Builder, node: Node) -> None:
    b.program.overlay(b.source(node.inputs[1]), _updated(b, node))


def _select(op: SelectRows, b: Builder, node: Node) -> None:
    b.program.select(b.source(node.inputs[0]), b.target(node.output))


def _split(op: Split, b: Builder, node: Node) -> None:
    for (start, _), part in zip(op.spec.columns, node.outputs, strict=True):
        b.program.copy(b.source(node.inputs[0]), start, part.width, b.target(part), 0)


def _concat(op: Concat, b: Builder, node: Node) -> None:
    target, starts = b.target(node.output), accumulate((x.width for x in node.inputs), initial=0)
    for part, start in zip(node.inputs, starts, strict=False):
        b.program.copy(b.source(part), 0, part.width, target, start)


_ALONE: dict[Any, tuple[str, Callable[[Any, Builder, Node], None]]] = {
    Activation: ("gate", _activate),
    Adapt: ("adapt", _adapt),
    Add: ("add", _add),
    Concat: ("copy", _concat),
    Elementwise: ("map", _map),
    Gain: ("gain", _gain),
    Mul: ("multiply", _multiply),
    Overlay: ("overlay", _overlay),
    Route: ("route", _route),
    SelectRows: ("select", _select),
    Split: ("copy", _split),
}
