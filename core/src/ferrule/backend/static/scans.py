"""The recurrent ops, a chunk of tokens at a time.

Inside a chunk a scan is a few matmuls. The first chunks of all sequences run side by side. Only a
prompt that is longer has more, and a bucket has room for few of those, which run in turn.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..graph.editor import Editor
from ..graph.graph import Graph
from ..graph.nodes import Node
from ..layout import NO_STATE, SPARE_SLOT
from ..ops.recurrent import CausalConv, GatedDelta, SSMScan
from .indices import numbers, take_rows

_CHUNK_LEN = 64


def chunk_scans(graph: Graph) -> Graph:
    """`graph` with its recurrent ops in chunks, where their references go token by token."""
    editor = Editor(graph)
    for node in graph.nodes:
        if _is_known(node):
            kind = StaticConv if node.is_a(CausalConv) else ChunkedScan
            inputs = (*node.inputs[:-1], editor.input("batch"))
            editor.replace(
                [node], [replace(node, op=kind(node.op), inputs=inputs, kernel=kind.__name__)]
            )
    return editor.graph()


def _is_known(node: Node) -> bool:
    if node.is_a(CausalConv):
        return node.op.spec.only_uses("num_channels", "kernel_size", "activation")
    sizes = "num_heads", "num_key_heads", "key_dim", "value_dim"
    return node.is_a(GatedDelta, SSMScan) and node.op.spec.only_uses(*sizes)


class _Sequences(NamedTuple):
    """`Batch.state_table`, by column."""

    starts: Tensor
    stops: Tensor
    reads: Tensor
    writes: Tensor

    @classmethod
    def of(cls, batch: Batch) -> "_Sequences":
        assert batch.state_table is not None
        return cls(*batch.state_table.unbind(1))

    def read(self, states: Tensor) -> Tensor:
        is_new = (self.reads == NO_STATE).view(-1, *[1] * (states.ndim - 1))
        return torch.where(is_new, 0, states.index_select(0, self.reads.clamp(min=0)))

    def owners(self, num_tokens: int) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its place in that. Both are 0 for padding."""
        tokens = numbers(num_tokens, self.starts)[:, None]
        is_own = (self.starts <= tokens) & (tokens < self.stops)
        seqs = numbers(len(self.starts), self.starts)
        return _pick(is_own, seqs), _pick(is_own, tokens - self.starts)


class StaticConv(nn.Module):
    """Each tap is one gather, from the step's tokens and the states before them."""

    def __init__(self, op: CausalConv) -> None:
        super().__init__()
        self._op = op

    def forward(self, x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return self._op._around(partial(self._convolve, states, _Sequences.of(batch)), x)

    def _convolve(self, states: Tensor, sequences: _Sequences, x: Tensor) -> Tensor:
        num_kept, starts = states.shape[1], sequences.starts
        rows = torch.cat((x, sequences.read(states).flatten(0, 1)))

        def windows(seqs: Tensor, places: Tensor) -> Tensor:
            """The inputs before each place. Those before the step are in the state."""
            places = places[:, None] + numbers(num_kept, x) - num_kept
            state_ends = len(x) + (seqs + 1) * num_kept
            origins = torch.where(places < 0, state_ends[:, None], take_rows(starts, seqs)[:, None])
            return take_rows(rows, origins + places)

        ends = windows(numbers(len(starts), x), sequences.stops - starts)
        _store(states, sequences.writes, ends)
        before, weight = windows(*sequences.owners(len(x))), self._op.weight
        return (before * weight[:-1]).sum(dim=1) + x * weight[-1]


class ChunkedScan(nn.Module):
    def __init__(self, op: GatedDelta | SSMScan) -> None:
        super().__init__()
        self._op = op

    def forward(self, *inputs: Any) -> Tensor:
        *own, states, batch = inputs
        return self._op._around(partial(_scan, states, batch), *own)


def _scan(states: Tensor, batch: Batch, *inputs: Tensor) -> Tensor:
    """`inputs` are those of `_Chunks.of`, with a row for each token."""
    sequences, num_tokens = _Sequences.of(batch), len(inputs[0])
    num_seqs, size = len(sequences.starts), min(batch.bucket.max_query_len, _CHUNK_LEN)
    num_later = (num_tokens - 1) // size if batch.bucket.max_query_len > size else 0
    seqs, places = sequences.owners(num_tokens)
    starts, stops, slots = sequences.starts, sequences.stops, sequences.writes
    token_chunks = seqs
    if num_later:
        # Later chunks are numbered in the order of their tokens. Spare ones are empty.
        begins = (places >= size) & (places % size == 0)
        later = begins.int().cumsum(0, dtype=torch.int32) - 1
        is_first = begins & (later == numbers(num_later, seqs)[:, None])
        starts = torch.cat((starts, _pick(is_first, numbers(num_tokens, seqs))))
        stops = torch.cat((stops, _pick(is_first, take_rows(stops, seqs))))
        slots = _pick(is_first, take_rows(slots, seqs))
        token_chunks = torch.where(places < size, seqs, num_seqs + later)

    tokens = starts[:, None] + numbers(size, seqs)
    is_real = tokens < stops[:, None]
    tokens = torch.where(is_real, tokens, 0)

    def by_chunk(x: Tensor) -> Tensor:
        """A token of zeros changes no state."""
        return torch.where(is_real.view(-1, size, *[1] * (x.ndim - 1)), take_rows(x, tokens), 0)

    chunks = _Chunks.of(*(by_chunk(x).transpose(1, 2) for x in inputs))
    after, first_outputs = chunks.part(0, num_seqs).advance(sequences.read(states))
    _store(states, sequences.writes, after)
    outputs = [first_outputs]
    for index in range(num_later):
        slot = slots[index : index + 1]
        after, output = chunks.part(num_seqs + index, 1).advance(states.index_select(0, slot))
        _store(states, slot, after)
        outputs.append(output)
    lanes = token_chunks * size + places % size
    return torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, lanes)


class _Chunks(NamedTuple):
    """All that does not depend on the states before. Each begins with [num_chunks, num_heads].

    Attributes:
        queries: [size, key_dim] Decayed from the chunk's start.
        scores: [size, size] What each token reads of those up to it.
        keys: [size, key_dim] Decayed to the chunk's end.
        values: [size, value_dim] What each token adds, if the state before is zeros.
        erasers: [size, key_dim] With the delta rule, each adds less by the state's answer to this.
        decay: [1, 1] Over the whole chunk.
    """

    queries: Tensor
    scores: Tensor
    keys: Tensor
    values: Tensor
    erasers: Tensor | None
    decay: Tensor

    @classmethod
    def of(
        cls,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None = None,
    ) -> "_Chunks":
        lanes, log_decay = numbers(query.shape[2], query), log_decay[..., None]
        # Each span is summed by itself: a difference of two long sums would lose the short ones.
        spans = torch.where(lanes[:, None] > lanes, log_decay, 0).cumsum(dim=2)
        decays = torch.where(lanes[:, None] >= lanes, spans.exp(), 0)
        from_start, erasers = log_decay.cumsum(dim=2).exp(), None
        if beta is not None:
            mix = _inverse(beta[..., None] * (key @ key.mT) * decays) * beta[:, :, None]
            value, erasers = mix @ value, mix @ (key * from_start)
        scores, to_end = (query @ key.mT) * decays, decays[:, :, -1, :, None]
        return cls(query * from_start, scores, key * to_end, value, erasers, from_start[:, :, -1:])

    def part(self, start: int, count: int) -> "_Chunks":
        return _Chunks._make(None if x is None else x[start : start + count] for x in self)

    def advance(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The states after the chunks, and their tokens' outputs."""
        values = self.values if self.erasers is None else self.values - self.erasers @ states
        outputs = self.queries @ states + self.scores @ values
        return states * self.decay + self.keys.mT @ values, outputs


def _inverse(x: Tensor) -> Tensor:
    """Of the identity plus what is below the diagonal of `x`, by blocks that double in size.

    A series of powers would take as many matmuls, and overflow where keys are alike.
    """
    lanes = numbers(x.shape[-1], x)
    apart, is_below = lanes[:, None] ^ lanes, lanes[:, None] > lanes
    inverse = (apart == 0).float() - torch.where(is_below & (apart == 1), x, 0)
    for level in range(1, (len(lanes) - 1).bit_length()):
        joins = is_below & (apart >= 2**level) & (apart < 2 ** (level + 1))
        inverse = inverse - inverse @ torch.where(joins, x, 0) @ inverse
    return inverse


def _store(states: Tensor, slots: Tensor, values: Tensor) -> None:
    states.index_copy_(0, slots.long(), values)  # on some chips `index_put_` copies every slot


def _pick(is_chosen: Tensor, values: Tensor) -> Tensor:
    """For each row its one chosen value, or else 0, which as a slot is the spare."""
    return torch.where(is_chosen, values, SPARE_SLOT).sum(dim=1, dtype=torch.int32)
