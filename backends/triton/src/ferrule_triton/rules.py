"""Which ops the kernels take, alone or together. A usual layer becomes four matmuls, attention,
and two kernels that add and normalise."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import (
    Activation,
    Adapt,
    Add,
    AllGather,
    AllReduce,
    Attend,
    Concat,
    Coverage,
    Elementwise,
    Embedding,
    ExpertMLP,
    Fields,
    Fusion,
    Graph,
    JoinedLinear,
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
    Value,
)

from . import fused
from .chip import Launcher
from .kernels.activation import ACTIVATIONS
from .kernels.pointwise import FUNCTIONS, pointwise
from .kernels.routing import ROUTINGS
from .parts import BlockEmbedding
from .planes import CODINGS
from .products import Product, product

COVERAGE = Coverage(
    {
        Activation: Fields("gated", activation=ACTIVATIONS),
        Adapt: Fields("in_features", "out_features", "widths", "num_slots", "rank", "first_id"),
        AllGather: Fields("widths"),
        AllReduce: Fields("num_ranks"),
        Attend: Fields("num_heads", "scale", "cache", "group"),
        Elementwise: Fields("constant", "gives_float32", function=FUNCTIONS),
        Embedding: Fields("vocab_size", "hidden_size", "scale", "first_id"),
        ExpertMLP: Fields(
            "num_experts", "num_active", "hidden_size", "inner_size", activation=ACTIVATIONS
        ),
        JoinedLinear: Fields("in_features", "out_features"),
        Linear: Fields("in_features", "out_features", "input_padding"),
        Norm: Fields("size", "eps", kind=("rms", "layer")),
        Rotary: Fields("head_dim", "dim"),
        Route: Fields("num_active", "jitter", routing=ROUTINGS),
        Split: Fields("columns"),
        **dict.fromkeys((Add, Concat, Mul, Overlay, SelectRows), Fields()),
    }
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
        for kinds, rule in (
            ((Attend,), self._attention),
            ((Add,), self._add_norm),
            ((AllReduce,), self._all_reduce),
            ((ExpertMLP,), self._experts),
            ((Norm,), self._norm),
            ((Linear, JoinedLinear), self._matmul),
            ((Embedding, Adapt), self._embedding),
            ((Activation, Elementwise, Mul), self._pointwise),
            ((AllGather, Concat, Overlay, SelectRows, Split), self._copy),
        ):
            for node in self.open(*kinds):
                rule(node)
        for node in self.nodes:
            if not node.kernel:
                node.op = partial(_owned, node.op)
        self._plan_prefetches()
        return self.graph()

    def _attention(self, attend: Node) -> None:
        nodes, qkv, norms, rotary, rows = self.attention(attend)
        kernel = partial(fused.attend, attend.op.spec, norms, rotary)
        inputs = qkv, rows or self.input("positions"), *attend.inputs[3:]
        self.fuse("attention", kernel, nodes, inputs)
        self._may_be_partial.add(qkv)

    def _add_norm(self, add: Node) -> None:
        def place(value: Value) -> int:
            return self.nodes.index(node) if (node := self.producer(value)) else -1

        residual, branch = sorted(add.inputs, key=place)
        norm = self._over_whole_rows(self.following(add, Norm))
        if norm and norm.inputs[0] not in (add.output, residual):
            norm = None
        is_of_residual = bool(norm and norm.inputs[0] is residual)
        branch_norm = self._over_whole_rows(self.before(branch, Norm))
        (branch,) = branch_norm.inputs if branch_norm else (branch,)
        matmul = None if branch_norm or is_of_residual else self.projection_before(branch)
        if matmul and residual in matmul.inputs:
            matmul = None
        if self.sole_reader(branch) and branch is not residual:
            self._may_be_partial.add(branch)

        kernel = fused.AddNorm(
            launch=self._launch,
            first=matmul and self._product(matmul, may_split=True),
            branch_norm=branch_norm and branch_norm.op,
            norm=norm and norm.op,
            norm_is_of_residual=is_of_residual,
            gives_fp8=bool(norm and self._only_fp8_reads(norm.output)),
            copies_residual=not self.is_dead_after(residual, norm or add),
        )
        nodes = [*(matmul.nodes if matmul else ()), *filter(None, (branch_norm, add, norm))]
        inputs = residual, *(matmul.inputs if matmul else [branch])
        name = "matmul+" * bool(matmul) + "add" + "+norm" * bool(norm)
        self.fuse(name, kernel, nodes, inputs, add.outputs + (norm.outputs if norm else ()))

    def _all_reduce(self, node: Node) -> None:
        kernel = partial(fused.all_reduce, self._launch, node.op, self._setup.dtype)
        self._may_be_partial.update(self.fuse("all_reduce", kernel, [node]).inputs)

    def _experts(self, experts: Node) -> None:
        nodes, (x, *scores) = [experts], experts.inputs
        route = self.before(scores[0], Route)
        if route and route.op.spec.num_active == experts.op.spec.num_active:
            nodes, scores = [route, experts], list(route.inputs)
        else:
            route = None
        router = route and self.projection_before(scores[0])
        if router and router.inputs == (x,):
            nodes, scores = router.nodes + nodes, []
        kernel = fused.Experts(
            experts.op,
            self._product(router, may_split=True) if router and not scores else None,
            route and route.op.spec,
            self._setup,
            self._launch,
            has_logit_rows=x.rows == "logits",
            leaves_partials=experts.output in self._may_be_partial,
        )
        self.fuse("experts", kernel, nodes, [self.input("batch"), x, *scores])

    def _norm(self, node: Node) -> None:
        gives_fp8 = bool(self._over_whole_rows(node)) and self._only_fp8_reads(node.output)
        self.fuse("norm", partial(fused.normalize, self._launch, node.op, gives_fp8), [node])

    def _matmul(self, linear: Node) -> None:
        matmul = self.projection(linear)
        may_split = not matmul.activation and matmul.output in self._may_be_partial
        kernel = fused.Matmul(self._product(matmul, may_split=may_split), leaves_partials=may_split)
        self.fuse("matmul", kernel, matmul.nodes, matmul.inputs)

    def _embedding(self, node: Node) -> None:
        op, setup, launch = node.op, self._setup, self._launch
        if node.is_a(Embedding):
            has_blocks = op.weight.format in CODINGS
            self.fuse("embed", BlockEmbedding(op, setup, launch) if has_blocks else op, [node])
        elif op.spec.first_id is not None and self.is_dead_after(node.inputs[0], node):
            self.fuse("adapt", partial(fused.adapt_embedding, launch, setup, op), [node])

    def _pointwise(self, node: Node) -> None:
        spec, kernel = node.op.spec, partial(pointwise, self._launch)
        if node.is_a(Elementwise):
            dtype = torch.float32 if spec.gives_float32 else None
            kernel = partial(kernel, spec.function, constant=spec.constant, dtype=dtype)
        elif node.is_a(Mul):
            kernel = partial(kernel, "scale", constant=1.0)
        elif spec.gated:
            return
        else:
            kernel = partial(kernel, spec.activation)
        self.fuse("pointwise", kernel, [node])

    def _copy(self, node: Node) -> None:
        """PyTorch's own kernels only move values, and so keep deterministic mode's promise."""
        self.fuse("copy", partial(_owned, node.op) if node.is_a(Split) else node.op, [node])

    def _plan_prefetches(self) -> None:
        then, has_attention = None, False
        for node in reversed(self.nodes):
            has_attention |= node.kernel == "attention"
            if isinstance(kernel := node.op, fused.Prefetcher):
                kernel.then, kernel.is_before_attention = then, has_attention
                if kernel.first:
                    then, has_attention = kernel.first, False

    def _product(self, matmul: Projection, *, may_split: bool) -> Product:
        linear, adapt, activation = (node and node.op for node in matmul)
        options: Any = {"adapt": adapt, "activation": activation and activation.spec}
        return product(linear, self._setup, self._launch, may_split=may_split, **options)

    def _over_whole_rows(self, norm: Node | None) -> Node | None:
        return norm if norm and norm.op.spec.size == norm.output.width else None

    def _only_fp8_reads(self, value: Value) -> bool:
        def takes_fp8(node: Node) -> bool:
            return node.is_a(Linear) and not node.refusal and node.op.weight.format == "fp8"

        return value not in self.outputs.values() and all(map(takes_fp8, self.readers(value)))


def _owned(op: Any, *inputs: Any) -> Any:
    """The results of `op` as contiguous copies, which a kernel may read and overwrite."""

    def copy(x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    results = op(*inputs)
    return tuple(map(copy, results)) if isinstance(results, tuple) else copy(results)
