"""Making layers of a checkpoint's tensors: this rank's part of each, on its device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from ferrule.backend import (
    MLP,
    AdaptedMLP,
    AllReduce,
    AllReduceSpec,
    Block,
    BlockSpec,
    Collectives,
    Decoder,
    Embedding,
    EmbeddingSpec,
    Experts,
    ExpertsSpec,
    JoinedLinear,
    Linear,
    LinearSpec,
    MLPSpec,
    Norm,
    NormSpec,
    SelfAttention,
    Setup,
    Weight,
)
from ferrule.weights.checkpoint import Checkpoint, Reordering
from ferrule.weights.convert import Converter
from ferrule.weights.stored import Matrix, Origin, block_width

from .adapters import AdapterSlots
from .family import Family
from .partition import Partition, scaled
from .rotary import Rotary

_ALIGNMENT = 16  # of a shard's width, for the kernels' sake


class Loader:
    """A family takes each matrix whole, and hands it back with its role, which says how to cut it.

    Products that widen are cut by rows and those that narrow again by columns, so a block needs
    one sum across the ranks for its attention, and one for its MLP.
    """

    def __init__(
        self,
        family: Family,
        partition: Partition,
        checkpoint: Checkpoint,
        setup: Setup,
        formats: Collection[str],
        collectives: Collectives | None,
    ) -> None:
        self.checkpoint, self.setup = checkpoint, setup
        self._family, self.collectives = family, collectives
        self.num_positions = setup.limits.max_seq_blocks * setup.block_size
        self._partition, self._place = partition, partition.placement
        self._convert = self._own = Converter(setup, formats)
        self._foreign = Converter(replace(setup, device=torch.device("meta")), formats)
        self._tables: dict[Rotary, Tensor] = {}
        self.adapters = AdapterSlots(setup) if setup.options.num_adapter_slots else None

    def find(self, starts: Sequence[str], end: str) -> str:
        """Which of `starts` makes a tensor's name with `end`. The first, if none does."""
        return next((start for start in starts if start + end in self.checkpoint), starts[0])

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Whole, on the device and in the model's dtype."""
        return self._convert.tensor(self.checkpoint.take(name, *shape))

    def matrix(
        self, name: str, num_rows: int, width: int, *, bias: bool = False, transposed: bool = False
    ) -> Matrix:
        """`name.weight` and `name.bias`, not read yet. A `transposed` one is [width, num_rows]."""
        order = None
        if transposed:
            weight = Weight(self.checkpoint.take(f"{name}.weight", width, num_rows).T)
        elif isinstance(self.checkpoint, Reordering):
            weight, order = self.checkpoint.take_stored(f"{name}.weight", num_rows, width)
        else:
            weight = self.checkpoint.take_matrix(f"{name}.weight", num_rows, width)
        offsets = self.checkpoint.take(f"{name}.bias", num_rows) if bias else None
        return Matrix(name, width, weight, offsets, _order=order)

    def matrices(self, name: str, count: int, num_rows: int, width: int) -> list[Matrix]:
        """Those that are stacked in the one tensor `name`."""
        stack = self.checkpoint.take(name, count, num_rows, width)
        return [Matrix(f"{name}[{i}]", width, Weight(data)) for i, data in enumerate(stack)]

    def head(self, name: str, embedding: Matrix, *, tied: bool, bias: bool = False) -> Matrix:
        """A head that the checkpoint holds is used even if the config ties it, as it may differ."""
        head = alias = replace(embedding, name=name)
        if not tied or f"{name}.weight" in self.checkpoint:
            head = self.matrix(name, embedding.num_rows, embedding.width)
            own, other = (m.rows(self._partition.vocabulary).weight for m in (head, embedding))
            if tied and own.format == other.format and torch.equal(own.data, other.data):
                head = alias
        return head.with_bias(self.checkpoint.take(f"{name}.bias", head.num_rows) if bias else None)

    def norm(self, name: str, spec: NormSpec, *, offset: float = 0.0) -> Norm:
        """The gain is the stored one plus `offset`."""
        gain = self.checkpoint.take(f"{name}.weight", spec.size)
        if offset:
            return Norm(spec, self._convert.tensor(gain.float() + offset, dtype=torch.float32))
        bias = self.tensor(f"{name}.bias", spec.size) if spec.kind == "layer" else None
        return Norm(spec, self._convert.tensor(gain), bias)

    def linear(self, matrix: Matrix) -> Linear:
        """A small product that every rank holds whole, unquantised."""
        return self._product([matrix], "dense")

    def attention(
        self,
        index: int,
        query: Matrix,
        key: Matrix,
        value: Matrix,
        out: Matrix,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> SelfAttention:
        spec = self._family.attention[index]
        own, own_kv = (scaled(run, spec.cache.head_dim) for run in self._partition.heads(spec))
        held = _widen(own, self._block_width(out))
        padding = (own.start - held.start, held.stop - own.stop)
        inputs = [query.rows(own), key.rows(own_kv), value.rows(own_kv)]
        return self.self_attention(
            index,
            self._adapted(self._widening(inputs), inputs),
            self._adapted(self._narrowing(out, held, padding), [out], columns=own),
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def self_attention(
        self,
        index: int,
        qkv: nn.Module,
        out: nn.Module,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> SelfAttention:
        """Layer `index`'s paged attention between any two modules."""
        spec = self._partition.attention(self._family.attention[index])
        cos_sin = long_cos_sin = None
        if self._family.rotaries:
            rotary = self._family.rotaries[index]
            cos_sin = self._table(rotary)
            if rotary.switch_within(self.num_positions):
                spec = replace(spec, rotary=None, long_rotary=spec.rotary)
                cos_sin, long_cos_sin = None, cos_sin
        cache_index, group = self._partition.caches.seats.get(index, (0, 0))
        return SelfAttention(
            spec,
            qkv,
            out,
            cos_sin=cos_sin,
            index=cache_index,
            group=group,
            query_norm=query_norm,
            key_norm=key_norm,
            long_cos_sin=long_cos_sin,
        )

    def mlp(self, spec: MLPSpec, *, gate: Matrix | None = None, up: Matrix, down: Matrix) -> MLP:
        whole = [up] if gate is None else [gate, up]
        own, held = self._inner(down)
        padding = (own.start - held.start, held.stop - own.stop)
        widening = self._widening(_padded_rows(whole, own, held))
        return MLP(
            spec,
            self._adapted(widening, [matrix.rows(own) for matrix in whole], padding=padding),
            self._adapted(self._narrowing(down, held), [down], columns=held),
        )

    def experts(
        self, spec: ExpertsSpec, router: Matrix, experts: Sequence[tuple[Matrix, Matrix, Matrix]]
    ) -> Experts:
        """Each of `experts` is a gate, an up and a down, with no bias."""
        ups, downs = [], []
        for gate, up, down in experts:
            own, held = self._inner(down)
            ups += _padded_rows([gate, up], own, held)
            downs.append(down.columns(held))

        def stack(matrices: list[Matrix]) -> Weight:
            format, *others = set(map(self._convert.layer_format, matrices))
            return self._convert.stack(matrices, "dense" if others else format)

        spec = replace(spec, inner_size=downs[0].width)
        return Experts(spec, self.linear(router), stack(ups), stack(downs))

    def block(self, spec: BlockSpec, **parts: nn.Module) -> Block:
        """`parts` are the arguments of `Block`."""
        reduce = self._all_reduce()
        if self.adapters and isinstance(mlp := parts["mlp"], MLP):
            parts["mlp"] = AdaptedMLP(mlp.spec, mlp.up, mlp.down)
            spec = replace(spec, has_adapted_mlp=True)
        return Block(replace(spec, is_sharded=bool(reduce)), **parts, reduce=reduce)

    def decoder(
        self,
        *,
        embedding: Matrix,
        block: Callable[[int], nn.Module],
        norm: Norm | None,
        head: Matrix,
        embedding_scale: float = 1.0,
        positions: Matrix | None = None,
        project_in: Matrix | None = None,
        project_out: Matrix | None = None,
    ) -> Decoder:
        """`block` makes the layer of that index. The family's spec must announce each extra."""
        spec, place, own = self._family.spec, self._place, self._partition.vocabulary
        is_first, is_last = place.stage == 0, place.stage == place.num_stages - 1
        is_sharded = place.tensor_size > 1
        parts: dict[str, nn.Module] = {
            name: nn.Identity() for name in ("embedding", "norm", "head")
        }
        weight = None
        if is_first:
            format = self._convert.vocabulary_format(embedding)
            weight = self._convert.stack([embedding.rows(own)], format)
            parts["embedding"] = self._embedding(
                weight, embedding.width, embedding_scale, own.start if is_sharded else None
            )
            if reduce := self._all_reduce():
                parts["reduce"] = reduce
            if positions:
                table = self._convert.stack([positions], "dense")
                parts["positions"] = self._embedding(table, positions.width, 1.0, None)
            if project_in:
                parts["project_in"] = self.linear(project_in)
        if is_last:
            format = self._convert.vocabulary_format(head)
            shared = weight if head.weight is embedding.weight else None
            parts["head"] = self._product([head.rows(own)], format, weight=shared)
            if norm:
                parts["norm"] = norm
            if project_out:
                parts["project_out"] = self.linear(project_out)
        if self.adapters:
            whole, shape = embedding.origin, (embedding.width, embedding.num_rows)
            for name, origin, is_held in (
                ("embedding", Origin(whole.name, shape, whole.columns, own), is_first),
                ("head", head.rows(own).origin, is_last),
            ):
                parts[name] = self.adapters.adapt(parts[name], [origin], (0, 0), is_held=is_held)
        spec = replace(
            spec,
            vocab_size=len(own),
            takes_embeddings=spec.takes_embeddings and is_first,
            is_sharded=is_sharded,
            starts_midway=not is_first,
            ends_midway=not is_last,
        )
        decoder = Decoder(spec, blocks=self._blocks(block), **parts)
        self._convert.report()
        return decoder

    def _table(self, rotary: Rotary) -> Tensor:
        if rotary not in self._tables:
            self._tables[rotary] = rotary.cos_sin(self.num_positions).to(self.setup.device)
        return self._tables[rotary]

    def _blocks(self, block: Callable[[int], nn.Module]) -> list[nn.Module]:
        """Other stages' layers are made too, with no data, so that their tensors are checked."""
        blocks, held = [], self._partition.layers
        for index in range(len(self._family.attention)):
            self._convert = self._own if index in held else self._foreign
            blocks.append(block(index))
        self._convert = self._own
        return blocks[held.start : held.stop]

    def _all_reduce(self) -> AllReduce | None:
        if self._place.tensor_size == 1:
            return None
        assert self.collectives
        return AllReduce(AllReduceSpec(num_ranks=self._place.tensor_size), self.collectives)

    def _embedding(
        self, table: Weight, width: int, scale: float, first_id: int | None
    ) -> Embedding:
        spec = EmbeddingSpec(
            vocab_size=len(table.data), hidden_size=width, scale=scale, first_id=first_id
        )
        return Embedding(spec, table, self.setup.dtype)

    def _block_width(self, matrix: Matrix) -> int:
        return max(map(block_width, (matrix.format, self._convert.layer_format(matrix))))

    def _inner(self, down: Matrix) -> tuple[range, range]:
        """This rank's share of an MLP's width, and the whole blocks of `down` that hold it."""
        unit = self._block_width(down)
        own = self._partition.share(down.width, max(unit, _ALIGNMENT))
        return own, _widen(own, unit)

    def _adapted(
        self,
        base: nn.Module,
        matrices: list[Matrix],
        *,
        columns: range | None = None,
        padding: tuple[int, int] = (0, 0),
    ) -> nn.Module:
        if not self.adapters:
            return base
        origins = [matrix.origin for matrix in matrices]
        if columns:  # `Matrix.columns` cuts only whole blocks
            origins = [o._replace(columns=o.columns[columns.start : columns.stop]) for o in origins]
        return self.adapters.adapt(base, origins, padding, is_held=self._convert is self._own)

    def _widening(self, matrices: list[Matrix]) -> nn.Module:
        """One product for several that share their input."""
        if len({matrix.format == "fp8" for matrix in matrices}) > 1:
            raise self._family.config.error(
                f"FP8 weights for only some of {', '.join(m.name for m in matrices)}, which are "
                "one product here; quantise all of them or none"
            )
        runs = groupby(matrices, self._convert.layer_format)
        first, *others = (self._product(list(run), format) for format, run in runs)
        size = sum(matrix.num_rows for matrix in matrices)
        return (
            JoinedLinear(replace(first.spec, out_features=size), [first, *others])
            if others
            else first
        )

    def _narrowing(self, matrix: Matrix, held: range, padding: tuple[int, int] = (0, 0)) -> Linear:
        """The ranks' results are summed, so only the first adds the bias."""
        part = matrix.columns(held)
        part = part.with_bias(None) if self._place.tensor_rank else part
        return self._product([part], self._convert.layer_format(matrix), padding)

    def _product(
        self,
        matrices: list[Matrix],
        format: str,
        padding: tuple[int, int] = (0, 0),
        weight: Weight | None = None,
    ) -> Linear:
        weight = weight or self._convert.stack(matrices, format)
        spec = LinearSpec(
            in_features=matrices[0].width - sum(padding),
            out_features=len(weight.data),
            input_padding=padding,
        )
        biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
        assert len(biases) in (0, len(matrices)), "all parts of a product have a bias, or none"
        return Linear(spec, weight, self._convert.tensor(*biases) if biases else None)


def _padded_rows(matrices: list[Matrix], own: range, held: range) -> list[Matrix]:
    """The `own` rows of each, with zero rows for the rest of `held`."""
    before, after = own.start - held.start, held.stop - own.stop
    pieces = [each for m in matrices for each in (m.zeros(before), m.rows(own), m.zeros(after))]
    return [piece for piece in pieces if piece.num_rows]


def _widen(run: range, unit: int) -> range:
    return range(run.start // unit * unit, -(-run.stop // unit) * unit)
