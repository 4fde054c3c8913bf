"""Which ops the kernels take, alone or together. A usual layer becomes four matmuls, attention,
and two kernels that add and normalise."""

from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any

import torch

from ferrule.backend import (
    Activation,
    Adapt,
    Add,
    AllGather,
    AllReduce,
    Attend,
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
    Projection,
    Rotary,
    Route,
    SelectRows,
    Setup,
    Split,
    SSMScan,
    Value,
)

from . import fused, pooling
from .chip import Launcher
from .kernels.activation import ACTIVATIONS
from .kernels.convolution import convolve
from .kernels.layers import MAX_LAYERS, side_by_side
from .kernels.movement import MAX_PARTS
from .kernels.norm import normalise_groups
from .kernels.pointwise import FUNCTIONS, pointwise
from .kernels.rotary import rotate
from .kernels.routing import ROUTINGS
from .kernels.scan import scan
from .matmuls import Matmul, make_matmul
from .packing import CODINGS
from .parts import BlockEmbedding

COVERAGE = Coverage(
    {
        Activation: Fields("gated", activation=ACTIVATIONS),
        Adapt: Fields("in_features", "out_features", "widths", "num_slots", "rank", "first_id"),
        AllGather: Fields("widths"),
        AllReduce: Fields("num_ranks"),
        Attend: Fields("num_heads", "scale", "cache", "group", "has_sinks"),
        CausalConv: Fields("num_channels", "kernel_size", activation=(None, *ACTIVATIONS)),
        Elementwise: Fields("constant", "gives_float32", function=FUNCTIONS),
        Embedding: Fields("vocab_size", "hidden_size", "scale", "first_id"),
        ExpertMLP: Fields(
            *("num_experts", "num_active", "hidden_size", "inner_size", "gated"),
            *("limit", "alpha", "up_offset", "has_bias", "scales_input"),
            activation=ACTIVATIONS,
        ),
        JoinedLinear: Fields("in_features", "out_features"),
        LatentAttend: Fields("num_heads", "scale", "cache", "group", "key_dim", "value_dim"),
        Linear: Fields("in_features", "out_features", "input_padding", "has_order"),
        Norm: Fields("size", "eps", "num_groups", kind=("rms", "layer")),
        Rotary: Fields("head_dim", "dim"),
        Route: Fields(
            *("num_active", "jitter", "has_bias", "num_groups", "num_active_groups", "has_scales"),
            routing=ROUTINGS,
        ),
        Split: Fields("columns"),
        **dict.fromkeys(
            (GatedDelta, SSMScan), Fields("num_heads", "num_key_heads", "key_dim", "value_dim")
        ),
        **dict.fromkeys((Add, Concat, Gain, Mul, Overlay, SelectRows), Fields()),
        **pooling.FIELDS,
    }
)
_STRIDED_KERNELS = (
    "pointwise",
    "norm",
    "group_norm",
    "rotary",
    "convolve",
    "scan",
    "latent_attention",
)


def select_kernels(graph: Graph, setup: Setup, launch: Launcher) -> Graph:
    return _Rules(graph, setup, launch).apply()


class _Rules(Fusion):
    def __init__(self, graph: Graph, setup: Setup, launch: Launcher) -> None:
        super().__init__(graph, COVERAGE)
        self._setup, self._launch = setup, launch
        self._may_be_partial: set[Value] = set()

    def apply(self) -> Graph:
        """The kernels that can add partial sums go first, so that their producers know."""
        pooling.fuse_pooling(self, self._setup, self._launch)
        for node in self.open(Attend):
            self._attention(node)
        for node in self.open(LatentAttend):
            self._latent_attention(node)
        for node in reversed(list(self.open(Add))):  # so that a sum can take in the one before it
            if not node.kernel:
                self._add_norm(node)
        for kinds, rule in (
            ((AllReduce,), self._all_reduce),
            ((ExpertMLP,), self._experts),
            ((Route,), self._route),
            ((Norm,), self._norm),
            ((Linear, JoinedLinear), self._matmul),
            ((Embedding, Adapt), self._embedding),
            ((Rotary,), self._rotary),
            ((CausalConv,), self._convolution),
            ((GatedDelta, SSMScan), self._scan),
            ((Mul,), self._mul),
            ((Gain,), self._gain),
            ((Activation, Elementwise), self._pointwise),
            ((SelectRows,), self._select_rows),
            ((Concat,), self._concat),
            ((AllGather, Overlay), self._copy),
            ((Split,), self._split),
        ):
            for node in self.open(*kinds):
                rule(node)
        is_replay = "mixed.0" in self.outputs
        if is_replay and not self._setup.options.deterministic:  # other code may round otherwise
            self._join_replayed_layers()
        for node in self.nodes:
            if not node.kernel:
                node.op = partial(_owned, node.op)
            elif isinstance(node.op, fused.AddNorm):  # only now has every reader its final place
                node.op.copies_residual = not self.is_dead_after(node.inputs[0], node)
        self._plan_prefetches()
        return self.graph()

    def _attention(self, attend: Node) -> None:
        chain = self.attention(attend, norms_across_heads=True, value_norm=True)
        nodes, qkv, norms, rotary, rows = chain
        kernel = partial(fused.attend, attend.op, norms, rotary, **self._use_of(attend))
        inputs = qkv, rows or self.input("positions"), *attend.inputs[3:]
        self._takes_partials(self.fuse("attention", kernel, nodes, inputs), qkv)

    def _latent_attention(self, attend: Node) -> None:
        """With the latent's RMS norm, and the rotation if queries and keys have the same."""
        query, rotary_query, latent, rotary_key, *others = attend.inputs
        nodes, norm, rotary = [attend], None, None
        node = self._over_whole_rows(self.before(latent, Norm))
        if node and node.op.spec.kind == "rms" and node.op.bias is None:
            nodes, norm, (latent,) = [node, *nodes], node.op, node.inputs
        first, second = (self.before(x, Rotary) for x in (rotary_query, rotary_key))
        if first and second and (first.op, first.inputs[1]) == (second.op, second.inputs[1]):
            nodes, rotary = [first, second, *nodes], first.op
            (rotary_query, rows), (rotary_key, _) = first.inputs, second.inputs
            others.append(rows)
        kernel = partial(fused.attend_latent, self._launch, attend.op, norm, rotary)
        inputs = query, rotary_query, latent, rotary_key, *others
        self.fuse("latent_attention", partial(kernel, **self._use_of(attend)), nodes, inputs)

    def _use_of(self, attend: Node) -> dict[str, Any]:
        return {"only_stores": attend.output is self.outputs.get("stored")}

    def _add_norm(self, add: Node) -> None:
        adds, (residual, *others, branch) = self._addends(add)
        gain = self._gain_after(add)
        norm = self._norm_after(gain or add, residual)
        is_of_residual = norm is not None and norm.inputs[0] is residual
        gating, scaling, branch_norm = steps = self._last_steps(branch)
        taken = [node for node in reversed(steps) if node]
        matmul = None if taken or is_of_residual else self.projection_before(branch)
        if matmul and residual in (*matmul.inputs, *others):  # cuBLAS would overwrite them
            matmul = None
        branch, *slots = matmul.inputs if matmul else [taken[0].inputs[0] if taken else branch]
        listed = {"slots": slots, "gates": gating.inputs[1:] if gating else (), "other": others}
        extras = {name: value for name, values in listed.items() for value in values}

        kernel = fused.AddNorm(
            launch=self._launch,
            first=self._make_matmul(matmul, may_split=True) if matmul else None,
            branch_norm=branch_norm.op if branch_norm else None,
            scale=scaling.op.spec.constant if scaling else None,
            extras=tuple(extras),
            gain=gain.op.weight if gain else None,
            norm=norm.op if norm else None,
            norm_is_of_residual=is_of_residual,
            gives_fp8=norm is not None and self._only_fp8_reads(norm.output),
        )
        node = self.fuse(
            "matmul+" * bool(matmul) + "add" + "+norm" * bool(norm),
            kernel,
            [*(matmul.nodes if matmul else taken), *adds, *filter(None, (gain, norm))],
            [residual, branch, *extras.values()],
            (gain or add).outputs + (norm.outputs if norm else ()),
        )
        self._takes_partials(node, *others, *([] if matmul else [branch]))

    def _addends(self, add: Node) -> tuple[list[Node], list[Value]]:
        """The sums to do as one, and their two or three addends in the order of their making."""

        def place(value: Value) -> int:
            return self.nodes.index(node) if (node := self.producer(value)) else -1

        for value, other in (add.inputs, add.inputs[::-1]):
            inner = self.before(value, Add)
            if inner and not self._norm_after(inner, min(inner.inputs, key=place)):
                return [inner, add], sorted((*inner.inputs, other), key=place)
        return [add], sorted(add.inputs, key=place)

    def _gain_after(self, add: Node) -> Node | None:
        gain = self.following(add, Gain)
        is_alone = gain and gain is self.sole_reader(add.output)
        return gain if gain and is_alone and len(gain.op.weight) == 1 else None

    def _norm_after(self, add: Node, residual: Value) -> Node | None:
        norm = self._over_whole_rows(self.following(add, Norm))
        return norm if norm and norm.inputs[0] in (add.output, residual) else None

    def _last_steps(self, branch: Value) -> tuple[Node | None, Node | None, Node | None]:
        """Backwards from a branch's end: its gate of one channel, its constant scale, its norm."""
        gating = self.before(branch, Mul)
        gating = gating if gating and gating.inputs[1].width == 1 else None
        branch = gating.inputs[0] if gating else branch
        scaling = self.before(branch, Elementwise)
        is_scale = scaling and scaling.op.spec.only_uses("constant", function=["scale"])
        scaling = scaling if is_scale else None
        branch = scaling.inputs[0] if scaling else branch
        return gating, scaling, self._over_whole_rows(self.before(branch, Norm))

    def _all_reduce(self, node: Node) -> None:
        kernel = partial(fused.all_reduce, self._launch, node.op, self._setup.dtype)
        self._takes_partials(self.fuse("all_reduce", kernel, [node]), *node.inputs)

    def _experts(self, experts: Node) -> None:
        nodes, (x, *scores), router = [experts], experts.inputs, None
        route = self.before(scores[0], Route)
        if route and route.op.spec.num_active == experts.op.spec.num_active:
            nodes, scores = [route, experts], list(route.inputs)
            if (matmul := self.projection_before(scores[0])) and matmul.inputs == (x,):
                nodes, scores = matmul.nodes + nodes, []
                router = self._make_matmul(matmul, may_split=True)
        else:
            route = None
        kernel = fused.Experts(
            experts.op,
            router,
            route.op if route else None,
            self._setup,
            self._launch,
            has_logit_rows=x.rows == "logits",
            leaves_partials=experts.output in self._may_be_partial,
        )
        node = self.fuse("experts", kernel, nodes, [self.input("batch"), x, *scores])
        self._takes_partials(node, *(scores if route else ()))

    def _route(self, node: Node) -> None:
        kernel = partial(fused.shares, self._launch, node.op, self._setup.dtype)
        self._takes_partials(self.fuse("route", kernel, [node]), *node.inputs)

    def _norm(self, node: Node) -> None:
        gives_fp8 = bool(self._over_whole_rows(node)) and self._only_fp8_reads(node.output)
        kernel, mul = partial(normalise_groups, self._launch, node.op), self.after(node.output, Mul)
        if not gives_fp8 and (gating := self.gating_before(node.inputs[0])):
            kernel = partial(kernel, activation=gating.activation)
            self.fuse("group_norm", kernel, [*gating.nodes, node], [gating.factors, gating.gates])
        elif mul and (gating := self.gating(mul)) and gating.factors.width == gating.gates.width:
            kernel = partial(kernel, activation=gating.activation, gates_last=True)
            self.fuse("group_norm", kernel, [node, *gating.nodes], [*node.inputs, gating.gates])
        elif not self._over_whole_rows(node):
            self.fuse("group_norm", kernel, [node])
        else:
            self.fuse("norm", partial(fused.normalize, self._launch, node.op, gives_fp8), [node])

    def _matmul(self, linear: Node) -> None:
        matmul = self.projection(linear)
        may_split = not matmul.activation and matmul.output in self._may_be_partial
        kernel = fused.LoneMatmul(
            self._make_matmul(matmul, may_split=may_split), leaves_partials=may_split
        )
        self.fuse("matmul", kernel, matmul.nodes, matmul.inputs)

    def _embedding(self, node: Node) -> None:
        op, setup, launch = node.op, self._setup, self._launch
        if node.is_a(Embedding):
            has_blocks = op.weight.format in CODINGS
            self.fuse("embed", BlockEmbedding(op, setup, launch) if has_blocks else op, [node])
        elif op.spec.first_id is not None and self.sole_reader(node.inputs[0]):
            self.fuse("adapt", partial(fused.adapt_embedding, launch, setup, op), [node])

    def _rotary(self, node: Node) -> None:
        self.fuse("rotary", partial(rotate, self._launch, node.op), [node])

    def _convolution(self, node: Node) -> None:
        kernel = partial(convolve, self._launch, node.op, self._setup.options.deterministic)
        self.fuse("convolve", kernel, [node], [*node.inputs[:-1], self.input("batch")])

    def _scan(self, node: Node) -> None:
        *matrices, states, _ = node.inputs
        kernel = partial(scan, self._launch, node.op, self._setup.options.deterministic)
        self.fuse("scan", kernel, [node], [self.input("batch"), states, *matrices])

    def _join_replayed_layers(self) -> None:
        """No layer of a replay needs another, so all convolve at once, and then all scan."""
        convolutions, scans = (
            [node for node in self.nodes if node.kernel == name] for name in ("convolve", "scan")
        )
        is_regular = len(scans) in (0, len(convolutions)) and all(x.kernel for x in self.nodes)
        is_regular &= len({len(node.inputs) for node in scans}) <= 1
        for name, nodes, axis in ("convolve", convolutions, 1), ("scan", scans, 0):
            if is_regular and 1 < len(nodes) <= MAX_LAYERS:
                settings = [node.op.args[1:] for node in nodes]
                kernel = partial(side_by_side, self._launch, nodes[0].op.func, axis, settings)
                inputs = [value for node in nodes for value in node.inputs]
                self.fuse(name, kernel, nodes, inputs, [node.output for node in nodes])

    def _mul(self, node: Node) -> None:
        """With the activation of one factor."""
        if gating := self.gating(node):
            kernel = partial(pointwise, self._launch, gating.activation)
            self.fuse("pointwise", kernel, gating.nodes, [gating.gates, gating.factors])
        else:
            self.fuse("pointwise", partial(pointwise, self._launch, "scale"), [node])

    def _gain(self, node: Node) -> None:
        self.fuse("pointwise", partial(fused.gain, self._launch, node.op.weight), [node])

    def _pointwise(self, node: Node) -> None:
        spec, launch = node.op.spec, self._launch
        if node.is_a(Elementwise):
            dtype = torch.float32 if spec.gives_float32 else None
            kernel = partial(pointwise, launch, spec.function, constant=spec.constant, dtype=dtype)
        else:
            function: Any = fused.gated_activation if spec.gated else pointwise
            kernel = partial(function, launch, spec.activation)
        self.fuse("pointwise", kernel, [node])

    def _select_rows(self, node: Node) -> None:
        x, rows = node.inputs
        concat = self.before(x, Concat)
        nodes = [concat, node] if concat and len(concat.inputs) <= MAX_PARTS else [node]
        parts = nodes[0].inputs if len(nodes) > 1 else (x,)
        if x.width:
            self.fuse("copy", partial(fused.join, self._launch), nodes, [rows, *parts])
        else:  # LoRA's slots, which kernels may read before they wait
            self._copy(node)

    def _concat(self, node: Node) -> None:
        if len(node.inputs) <= MAX_PARTS:
            self.fuse("copy", partial(fused.join, self._launch, None), [node])
        else:
            self._copy(node)

    def _copy(self, node: Node) -> None:
        """PyTorch's own kernels only move values, and so keep deterministic mode's promise."""
        self.fuse("copy", node.op, [node])

    def _split(self, node: Node) -> None:
        """A part stays a view if its readers take one, and nothing else could overwrite it."""

        def takes_views(reader: Node) -> bool:
            return reader.kernel in _STRIDED_KERNELS or any(w.kind == "Concat" for w in reader.work)

        is_private = self.sole_reader(node.inputs[0]) is not None
        views = [
            is_private and x not in self.outputs.values() and all(map(takes_views, self.readers(x)))
            for x in node.outputs
        ]
        self.fuse("view" if all(views) else "copy", partial(_owned, node.op, views=views), [node])

    def _takes_partials(self, node: Node, *values: Value) -> None:
        self._may_be_partial.update(
            value for value in values if self.sole_reader(value) and node.inputs.count(value) == 1
        )

    def _plan_prefetches(self) -> None:
        then, has_attention = None, False
        for node in reversed(self.nodes):
            has_attention |= node.kernel in ("attention", "latent_attention")
            if isinstance(kernel := node.op, fused.Prefetcher):
                kernel.then, kernel.is_before_attention = then, has_attention
                if kernel.first:
                    then, has_attention = kernel.first, False

    def _make_matmul(self, matmul: Projection, *, may_split: bool) -> Matmul:
        linear, adapt, activation = (node and node.op for node in matmul)
        options: Any = {"adapt": adapt, "activation": activation and activation.spec}
        return make_matmul(linear, self._setup, self._launch, may_split=may_split, **options)

    def _over_whole_rows(self, norm: Node | None) -> Node | None:
        return norm if norm and norm.op.spec.size == norm.output.width else None

    def _only_fp8_reads(self, value: Value) -> bool:
        def takes_fp8(node: Node) -> bool:
            return node.is_a(Linear) and not node.refusal and node.op.weight.format == "fp8"

        return value not in self.outputs.values() and all(map(takes_fp8, self.readers(value)))


def _owned(op: Any, *inputs: Any, views: Iterable[bool] = repeat(False)) -> Any:
    """The results of `op` as contiguous copies, which a kernel may overwrite, but for `views`."""
    results = op(*inputs)
    copies = tuple(
        x if is_view else x.clone(memory_format=torch.contiguous_format)
        for x, is_view in zip(
            results if isinstance(results, tuple) else [results], views, strict=False
        )
    )
    return copies if isinstance(results, tuple) else copies[0]
