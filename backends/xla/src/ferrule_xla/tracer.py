"""Turning a step into XLA programs, which then run with no tracing.

Left to itself torch_xla traces every step anew, and a failed compilation loses each tensor that
the step wrote. Here a step is traced once, and its writes are taken back before it compiles.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import Program, StepFunction

from .runtime import metrics, native, torch_xla, xla_builder

_trace: ContextVar["_Trace | None"] = ContextVar("trace", default=None)


@contextmanager
def tracing(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Whatever is done to `tensors` inside never reaches the device."""
    torch_xla.sync(wait=True)
    _, contents = native._get_tensors_xla_device_data_node(tensors)
    try:
        yield
    finally:
        _replace(tensors, contents)


def compile(step: StepFunction, example: Tensor) -> Program:
    """The buffers that the step writes are donated, so that it writes them in place."""
    buffers = [*step.buffers.values()]
    with tracing(buffers):
        trace = _Trace(buffers, example)
        token = _trace.set(trace)
        try:
            with _on_the_device():
                outputs = step(example)
                results = trace.cut([*outputs.values()])
        finally:
            _trace.reset(token)
        sources = dict(zip(outputs, trace.sources(results), strict=True))
    pieces = trace.pieces
    last_reads = {x: piece for piece in pieces for x in piece.inputs if isinstance(x, int)}
    kept = {x for x in sources.values() if isinstance(x, int)}

    def program(packed: Tensor) -> dict[str, Tensor]:
        values = {0: packed}

        def find(source: Tensor | int) -> Tensor:
            return values[source] if isinstance(source, int) else source

        for piece in pieces:
            results = native._run_cached_graph(piece.key, [*map(find, piece.inputs)])
            _replace(piece.written, results[len(piece.outputs) : -1])
            values.update(zip(piece.outputs, results, strict=False))
            values = {
                i: x for i, x in values.items() if i in kept or last_reads.get(i) is not piece
            }
        return {name: find(source) for name, source in sources.items()}

    return program


def cut(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Inside `compile`, end a program with these results, and give what stands for them."""
    return trace.cut(tensors) if (trace := _trace.get()) else tensors


class _Piece(NamedTuple):
    """One program. A number is a value of this run: 0 the upload, and else an earlier result."""

    key: bytes
    inputs: list[Tensor | int]
    outputs: range
    written: list[Tensor]


class _Trace:
    def __init__(self, buffers: list[Tensor], example: Tensor) -> None:
        self.pieces: list[_Piece] = []
        self._buffers, self._values = buffers, [example]
        self._begin()

    def cut(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        copies = [x.clone() for x in tensors]  # XLA merges repeats
        is_new = native._check_tensor_need_materialization(copies)
        is_written = native._check_tensor_need_materialization(self._buffers)
        if not any(is_new) and not any(is_written):
            return copies
        outputs = [*compress(copies, is_new)]
        for content, is_donated in zip(self._contents, is_written, strict=True):
            native._set_buffer_donation(content, is_donated)
        donated = dict(compress(zip(self._buffer_ids, self._buffers, strict=True), is_written))
        # XLA pairs donated inputs with results of their size in order, and copies if they differ.
        order, _ = native._get_tensors_xla_device_data_node([*outputs, *donated.values()])
        written = [donated[i] for i in sorted(donated, key=[*order, *donated].index)]
        results, first = [*outputs, *written], len(self._values)
        results.append(_seal(results))
        inputs = self._inputs(results)
        with _donating():
            key = native._get_graph_hash(results)
            native._xla_warm_up_cache(results, [])
        self.pieces.append(_Piece(key, inputs, range(first, first + len(outputs)), written))

        _replace([*compress(self._buffers, is_written)], [*compress(self._contents, is_written)])
        self._values += [torch.zeros(x.shape, dtype=x.dtype).to(x.device) for x in outputs]
        self._begin()
        stand_ins = iter(self._values[first:])
        return [next(stand_ins) if new else x for x, new in zip(copies, is_new, strict=True)]

    def sources(self, tensors: Sequence[Tensor]) -> list[Tensor | int]:
        """Where a run finds each of what `cut` gave."""
        return [self._inputs([x])[0] for x in tensors]

    def _inputs(self, results: Sequence[Tensor]) -> list[Tensor | int]:
        """Those that are neither buffers nor values are constants, which stay as traced."""
        ids, traced = native._get_tensors_xla_device_data_node(results)
        return [self._known.get(i, tensor) for i, tensor in zip(ids, traced, strict=True)]

    def _begin(self) -> None:
        # A sum across chips waits for the one before it, which would draw that into this program.
        native._set_all_reduce_token(str(native._xla_get_default_device()), None)
        self._buffer_ids, self._contents = native._get_tensors_xla_device_data_node(self._buffers)
        value_ids, _ = native._get_tensors_xla_device_data_node(self._values)
        self._known: dict[int, Tensor | int] = {i: number for number, i in enumerate(value_ids)}
        self._known.update(zip(self._buffer_ids, self._buffers, strict=True))


def _seal(results: Sequence[Tensor]) -> Tensor:
    """One more result, whose hash follows the wiring of the others.

    torch_xla's own takes inputs of one shape for alike, and may run `x + y` in place of `x + x`.
    """
    wiring = hashlib.sha256(native._get_xla_tensors_text(results).encode()).hexdigest()
    zero = torch.zeros((), dtype=torch.float32, device=results[0].device)
    return native._xla_user_computation(f"xla::{wiring}", [zero], _identity())[0]


@cache
def _identity() -> Any:
    scalar = xla_builder.mkshape(xla_builder.Type.F32, ())
    return xla_builder.create_computation("identity", lambda x: x, [scalar])


def _replace(tensors: Sequence[Tensor], contents: Sequence[Tensor]) -> None:
    for tensor, content in zip(tensors, contents, strict=True):
        native._replace_xla_tensor(tensor, content)


@contextmanager
def _on_the_device() -> Iterator[None]:
    """What the host took part in would be computed once, from the example, and never change."""

    def counts() -> dict[str, int]:
        fallbacks = {op: metrics.counter_value(op) for op in metrics.executed_fallback_ops()}
        num_reads, *_ = metrics.metric_data("TransferFromDeviceTime") or [0]
        return fallbacks | {"a read by the host": num_reads}

    before = counts()
    yield
    if causes := [name for name, count in counts().items() if count != before.get(name)]:
        raise RuntimeError(f"an XLA program cannot hold {' or '.join(causes)}")


@contextmanager
def _donating() -> Iterator[None]:
    before = native._xla_get_enable_alias_with_buffer_donor_config()
    native._xla_set_enable_alias_with_buffer_donor_config(True)
    try:
        yield
    finally:
        native._xla_set_enable_alias_with_buffer_donor_config(before)
