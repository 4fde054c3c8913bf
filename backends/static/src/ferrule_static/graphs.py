"""Programs that fail on whatever a static-shape chip would recompile for, or get wrong."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ferrule.backend import Buckets, Graphs, Program, Samples, Setup, Shape

aten = torch.ops.aten

# These may take or make int64, but only as indices: they do no arithmetic on it.
_INDEXING = {aten._to_copy, aten.argmax, aten.gather, aten.topk}
_READING_BACK = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}

Trace = list[tuple[Any, ...]]


class StrictGraphs(Graphs):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._num_compilations = 0

    def buckets(self) -> Buckets:
        """Decode buckets and one-prompt buckets, as on chips where the two cannot share a step."""
        limits = self.setup.limits
        contexts = _ladder(4, limits.max_seq_blocks, 8)
        decodes = [(size, size, 1) for size in _ladder(1, limits.max_num_seqs, 8)]
        prompts = [(size, 1, size) for size in _ladder(32, limits.max_num_tokens, 4)]
        mixed = [(32, 32, 32)]  # also lets a step score many prompt tokens
        return Buckets(
            limits.shape(*sizes, blocks)
            for sizes in decodes + prompts + mixed
            for blocks in contexts
        )

    def compile(self, step: Program, bucket: Shape, example: Tensor) -> Program:
        self._num_compilations += 1
        with _Tracer() as compiled:
            step(example)

        def program(packed: Tensor) -> Samples:
            if packed.shape != example.shape:
                raise RuntimeError(
                    f"an upload of {len(packed)} values is outside the warm-up list: "
                    f"the bucket of {bucket} takes {len(example)}"
                )
            with _Tracer(expected=compiled.trace):
                return step(packed)

        return program

    def num_compilations(self) -> int:
        return self._num_compilations


class _Tracer(TorchDispatchMode):
    """Records each operation with its shapes and constants, and holds it to an earlier run's."""

    def __init__(self, expected: Trace | None = None) -> None:
        super().__init__()
        self.trace: Trace = []
        self._expected = expected

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in _READING_BACK:
            raise RuntimeError(f"{op} makes the host wait for a value inside a step")
        result = op(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, result))
        dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)}
        if torch.float64 in dtypes:
            raise TypeError(f"{op} uses float64, which this device lacks")
        if torch.int64 in dtypes and not op.is_view and op.overloadpacket not in _INDEXING:
            raise TypeError(f"{op} computes in int64, which this device narrows")

        entry = op, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        index = len(self.trace)
        if self._expected is not None and self._expected[index : index + 1] != [entry]:
            raise RuntimeError(f"operation {index} is outside the warm-up list: {entry}")
        self.trace.append(entry)
        return result


def _ladder(first: int, last: int, ratio: int) -> list[int]:
    return [last] if first >= last else [first, *_ladder(first * ratio, last, ratio)]
