"""Tensor parallelism, found from the flow of data, so that no family takes part.

A matmul whose input comes, channel by channel, from other matmuls or from the heads of attention or
of a scan is row-parallel, and those are column-parallel. So a usual layer needs one sum
across the ranks for its heads, and one for its MLP. Any other matmul's shares are gathered, and
every rank computes all else whole.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ferrule.backend import (
    Activation,
    Add,
    AllGather,
    AllGatherSpec,
    AllReduce,
    AllReduceSpec,
    CausalConv,
    Elementwise,
    GatedDelta,
    Mul,
    Node,
    Split,
    SplitSpec,
    Value,
)
from ferrule.backend.graph.editor import Editor
from ferrule.weights.stored import Matrix

from ..partition import scaled, share
from ..unloaded import (
    ATTENTION_OPS,
    UnloadedAttend,
    UnloadedEmbedding,
    UnloadedExperts,
    UnloadedLatentAttend,
    UnloadedLinear,
    UnloadedNorm,
    UnloadedRecurrent,
    UnloadedRotary,
)
from ..weight_loader import WeightLoader
from .sums import merge_sums

_ALIGNMENT = 16  # of a shard's width, for the kernels' sake


def shard(editor: Editor, weights: WeightLoader) -> None:
    if weights.partition.placement.tensor_size > 1:
        _Sharder(editor, weights).run()
        merge_sums(editor)


class _Sharder:
    def __init__(self, editor: Editor, weights: WeightLoader) -> None:
        assert weights.collectives
        self._editor, self._weights, self._collectives = editor, weights, weights.collectives
        self._partition, self._place = weights.partition, weights.partition.placement
        self._done: set[Node] = set()

    def run(self) -> None:
        """From the end, so that a row-parallel matmul claims its sources."""
        editor = self._editor
        if logits := editor.outputs.get("logits"):
            editor.outputs["logits"] = self._narrow(logits, self._partition.vocabulary)
        for node in editor.nodes[::-1]:
            if node in self._done:
                continue
            if node.is_a(UnloadedLinear) and node.op.role == "layer":
                self._row_parallel(node)
            elif editor.outputs.get("draft_logits") in node.outputs:
                self._gathered_rows(node)
            elif node.is_a(UnloadedEmbedding) and node.op.role == "vocabulary":
                own = self._partition.share(node.op.matrix.num_rows)
                node.op = replace(node.op, matrix=node.op.matrix.rows(own), first_id=own.start)
                self._sum(node)
            elif node.is_a(UnloadedExperts):
                can_be_whole = node.op.spec.num_experts >= self._place.tensor_size
                is_whole = can_be_whole and self._weights.setup.options.expert_parallel
                (self._whole_experts if is_whole else self._sliced_experts)(node)
            elif node.is_a(*ATTENTION_OPS):
                self._gathered_heads(node)
            elif self._can_share_out(node):
                self._gathered_scan(node)

    def _row_parallel(self, node: Node) -> None:
        (x,), (matrix,) = node.inputs, node.op.matrices
        sources = list(self._sources(x))
        if self._weights.has_order(matrix):  # a run of its columns has a part of every group
            self._gathered_rows(node)
            return
        if attend := next((each for each in sources if each and each.is_a(*ATTENTION_OPS)), None):
            own = self._own_heads(attend)
        elif scan := next(filter(None, map(self._scan_behind, sources)), None):
            own = self._own_values(scan)
        elif self._is_an_mlp(x, sources):
            own = self._own_inner(matrix)
        else:
            self._gathered_rows(node)
            return
        held = _whole_units(own, self._weights.block_width(matrix))
        padding = own.start - held.start, held.stop - own.stop
        node.op = replace(node.op, matrices=[self._term(matrix, held)], input_padding=padding)
        self._editor.rewire(node, inputs=[self._narrow(x, own)])
        self._sum(node)

    def _gathered_rows(self, node: Node) -> None:
        """A matmul that pairs with no other is column-parallel, so that no rank holds all of it."""
        width, num_ranks = node.output.width, self._place.tensor_size
        if width >= num_ranks * _ALIGNMENT:
            shares = [share(width, rank, num_ranks) for rank in range(num_ranks)]
            op = AllGather(AllGatherSpec(widths=tuple(map(len, shares))), self._collectives)
            self._editor.append_to(node, op)
            self._narrow(node.output, shares[self._place.tensor_rank])

    def _is_an_mlp(self, inner: Value, sources: list[Node | None]) -> bool:
        are_matmuls = all(each and _can_cut_rows(each) for each in sources)
        is_direct = self._editor.producer(inner) in sources  # then the factors of a low rank
        return are_matmuls and not is_direct and inner.width >= self._place.tensor_size

    def _whole_experts(self, node: Node) -> None:
        """Every rank routes every token, and keeps the shares of its own experts."""
        op, (x, shares) = node.op, node.inputs
        own, num_parts = self._partition.share(op.spec.num_experts), op.spec.num_up_parts
        node.op = UnloadedExperts(
            replace(op.spec, num_experts=len(own), num_active=min(op.spec.num_active, len(own))),
            op.ups[num_parts * own.start : num_parts * own.stop],
            op.downs[own.start : own.stop],
            first_expert=own.start,
        )
        self._editor.rewire(node, inputs=[x, self._split(shares, own)])
        self._sum(node)

    def _sliced_experts(self, node: Node) -> None:
        op = node.op
        own = self._own_inner(op.downs[0])
        held = _whole_units(own, max(map(self._weights.block_width, op.downs)))
        before, after = own.start - held.start, held.stop - own.stop
        if held != own and op.spec.activation == "sigmoid":  # the padding would not stay zero
            raise ValueError(
                f"experts with a sigmoid cannot be cut at channels {own.start} to {own.stop}, "
                "inside a block of their format; use enable_expert_parallel, or fewer ranks"
            )
        ups = [part for up in op.ups for part in (up.zeros(before), up.rows(own), up.zeros(after))]
        node.op = UnloadedExperts(
            replace(op.spec, inner_size=len(held)),
            [part for part in ups if part.num_rows],
            [self._term(down, held) for down in op.downs],
            own_inner=own,
        )
        self._sum(node)

    def _gathered_heads(self, node: Node) -> None:
        """A rank caches only its own heads, also where no matmul follows them."""
        spec, ranks = node.op.spec, range(self._place.tensor_size)
        widths = (len(self._partition.heads(spec, r).query) * spec.output_dim for r in ranks)
        self._editor.append_to(
            node, AllGather(AllGatherSpec(widths=tuple(widths)), self._collectives)
        )
        self._narrow(node.output, self._own_heads(node))

    def _gathered_scan(self, scan: Node) -> None:
        """Before a norm across the ranks' heads, but after any gate, which is then gathered too."""
        last, ranks = scan, range(self._place.tensor_size)
        while (reader := self._editor.sole_reader(last.output)) and _unit(reader) == 1:
            last = reader
        widths = tuple(len(self._own_values(scan, rank)) for rank in ranks)
        self._editor.append_to(last, AllGather(AllGatherSpec(widths=widths), self._collectives))
        self._narrow(last.output, self._own_values(scan))

    def _narrow(self, value: Value, columns: range) -> Value:
        """Only those columns of `value`, of which the rest are then not computed, if possible."""
        if len(columns) == value.width:
            return value
        node = self._private_producer(value)
        if node and _can_cut_rows(node):
            table, (matrix,) = node.op.tied_to, node.op.matrices
            cut = {"matrices": [matrix.rows(columns)], "tied_to": table and table.rows(columns)}
            node.op = replace(node.op, **cut)
        elif node and node.is_a(*ATTENTION_OPS) and columns == self._own_heads(node):
            self._narrow_heads(node)
        elif node and self._can_share_out(node) and columns == self._own_values(node):
            self._narrow_scan(node)
        elif node and _is_whole(columns, node):
            if node.is_a(UnloadedNorm) and node.op.spec.num_groups > 1:
                node.op = node.op.groups(columns)
            self._narrow_inputs(node, {x: columns for x in node.inputs if x.width == value.width})
        else:
            return self._split(value, columns)
        self._done.add(node)
        value.width = len(columns)
        return value

    def _narrow_heads(self, node: Node) -> None:
        op, spec = node.op, node.op.spec
        heads, kv_heads = self._partition.heads(spec)
        if node.is_a(UnloadedLatentAttend):
            op.up = op.up.rows(scaled(heads, spec.key_dim + spec.value_dim))
            columns = [scaled(heads, spec.key_dim), scaled(heads, spec.rotary_dim)]
            self._keep_whole(node.inputs[2])
        else:
            columns = [scaled(each, spec.head_dim) for each in (heads, kv_heads, kv_heads)]
        if node.is_a(UnloadedAttend):
            op.sinks = op.sinks[heads.start : heads.stop]
        self._narrow_inputs(node, dict(zip(node.inputs, columns, strict=False)))
        op.spec = self._partition.attention(spec)

    def _keep_whole(self, latent: Value) -> None:
        """A latent's matmul and those beside it are small, and not worth a gather each."""
        node = self._editor.producer(latent)
        if node and node.is_a(UnloadedNorm):
            node = self._editor.producer(node.inputs[0])
        if node and node.is_a(UnloadedLinear):
            siblings = self._editor.readers(node.inputs[0])
            self._done.update(each for each in siblings if each.is_a(UnloadedLinear))

    def _narrow_scan(self, node: Node) -> None:
        """To this rank's heads, in the convolution and the matmul before it too."""
        (x, *gates, _, _), spec = node.inputs, node.op.spec
        convolution, projection = self._convolved(x)
        heads, key_heads = self._partition.heads(spec)
        keys = torch.tensor(scaled(key_heads, spec.key_dim))
        keys, values = (
            torch.cat((keys, keys + spec.key_width)),
            torch.tensor(self._own_values(node)),
        )
        if node.op.kind is GatedDelta:
            channels = torch.cat((keys, values + 2 * spec.key_width))
        else:
            channels = torch.cat((values, keys + spec.value_width))

        projection.op = replace(projection.op, matrices=[projection.op.matrices[0].take(channels)])
        convolution.op = convolution.op.cut(channels, num_channels=len(channels))
        node.op = node.op.cut(
            torch.tensor(heads), num_heads=len(heads), num_key_heads=len(key_heads)
        )
        projection.output.width = x.width = len(channels)
        self._done.add(projection)
        self._narrow_inputs(node, dict.fromkeys(gates, heads))

    def _scan_behind(self, node: Node | None) -> Node | None:
        """The scan that `node` is or normalises, if each rank can do both for heads of its own."""
        if not node or self._can_share_out(node):
            return node
        if not node.is_a(UnloadedNorm):
            return None
        sources = filter(None, self._sources(node.inputs[0]))
        if not (scan := next(filter(self._can_share_out, sources), None)):
            return None
        size, ranks = node.op.spec.size, range(self._place.tensor_size)
        return None if any(len(self._own_values(scan, r)) % size for r in ranks) else scan

    def _can_share_out(self, node: Node) -> bool:
        """Whether it is a scan with a head for every rank."""
        if not node.is_a(UnloadedRecurrent) or node.op.kind is CausalConv:
            return False
        has_enough = all(self._own_values(node, rank) for rank in range(self._place.tensor_size))
        return has_enough and bool(self._convolved(node.inputs[0]))

    def _convolved(self, value: Value) -> tuple[Node, ...]:
        """The convolution and the matmul that make `value` for one reader, or nothing."""
        node = self._private_producer(value)
        if not node or not node.is_a(UnloadedRecurrent) or node.op.kind is not CausalConv:
            return ()
        source = self._private_producer(node.inputs[0])
        return (node, source) if source and _can_cut_rows(source) else ()

    def _narrow_inputs(self, node: Node, columns: dict[Value, range]) -> None:
        narrowed = {value: self._narrow(value, run) for value, run in columns.items()}
        self._editor.rewire(node, inputs=[narrowed.get(value, value) for value in node.inputs])

    def _split(self, value: Value, columns: range) -> Value:
        source, part = self._editor.producer(value), Value(len(columns), value.rows)
        assert source
        op = Split(SplitSpec(columns=((columns.start, columns.stop),)))
        self._editor.insert_after(source, Node(op, (value,), (part,), layer=source.layer))
        return part

    def _sources(self, value: Value) -> Iterator[Node | None]:
        """The nodes that `value` comes from channel by channel. None is one with other readers."""
        if (node := self._private_producer(value)) and _unit(node) == 1:
            for each in dict.fromkeys(x for x in node.inputs if x.width == value.width):
                yield from self._sources(each)
        else:
            yield node

    def _private_producer(self, value: Value) -> Node | None:
        num_uses = len(self._editor.readers(value)) + (value in self._editor.outputs.values())
        return self._editor.producer(value) if num_uses == 1 else None

    def _own_heads(self, attend: Node) -> range:
        spec = attend.op.spec
        return scaled(self._partition.heads(spec).query, spec.output_dim)

    def _own_values(self, scan: Node, rank: int | None = None) -> range:
        spec = scan.op.spec
        return scaled(self._partition.heads(spec, rank).query, spec.value_dim)

    def _own_inner(self, down: Matrix) -> range:
        return self._partition.share(down.width, max(self._weights.block_width(down), _ALIGNMENT))

    def _term(self, matrix: Matrix, columns: range) -> Matrix:
        """This rank's part of a row-parallel matrix. The sum must have the bias only once."""
        part = matrix.columns(columns)
        return part.with_bias(None) if self._place.tensor_rank else part

    def _sum(self, node: Node) -> None:
        spec = AllReduceSpec(num_ranks=self._place.tensor_size)
        self._editor.append_to(node, AllReduce(spec, self._collectives))


def _can_cut_rows(node: Node) -> bool:
    return node.is_a(UnloadedLinear) and node.op.role != "exact"


def _unit(node: Node) -> int | None:
    """The width of the runs of channels that the op takes each alone, if it has such."""
    if node.is_a(UnloadedNorm):
        return node.op.spec.size
    if node.is_a(UnloadedRotary):
        return node.op.angles.spec.head_dim
    if node.is_a(Activation):
        return None if node.op.spec.gated else 1
    return 1 if node.is_a(Add, Elementwise, Mul) else None


def _is_whole(columns: range, node: Node) -> bool:
    """Whether the op can make these columns from the same ones of its inputs."""
    return (unit := _unit(node)) is not None and _whole_units(columns, unit) == columns


def _whole_units(run: range, unit: int) -> range:
    return range(run.start // unit * unit, -(-run.stop // unit) * unit)
