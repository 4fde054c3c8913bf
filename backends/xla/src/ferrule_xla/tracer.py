"""Turning a step into an XLA program, which then runs with no Python in it.

Left to itself torch_xla traces every step anew, and a failed compilation loses each tensor that
the step wrote. Here a step is traced once, and its writes are taken back before it compiles.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

from torch import Tensor

from ferrule.backend import Program, Samples

from .runtime import metrics, native, torch_xla

# These belong to the process, as torch_xla's own trace does.
_state: list[weakref.ref[Tensor]] = []
is_tracing = False


def track(tensor: Tensor) -> Tensor:
    """For a tensor that steps write in place. A program takes its buffer over."""
    _state[:] = [ref for ref in _state if ref() is not None] + [weakref.ref(tensor)]
    flush()  # until now it was a formula, with no buffer
    return tensor


def flush() -> None:
    """Run what was done outside a program. Else each later read would compute it all again."""
    if not is_tracing:
        torch_xla.sync()


@contextmanager
def tracing() -> Iterator[list[Tensor]]:
    """Yields the state. Whatever is done to it inside never reaches the device."""
    global is_tracing
    torch_xla.sync(wait=True)
    state = [tensor for ref in _state if (tensor := ref()) is not None]
    _, buffers = native._get_tensors_xla_device_data_node(state)
    is_tracing = True
    try:
        yield state
    finally:
        is_tracing = False
        _replace(state, buffers)


def compile(step: Program, example: Tensor) -> Program:
    with tracing() as state:
        argument_ids, buffers = native._get_tensors_xla_device_data_node([*state, example])
        with _no_fallbacks():
            samples = [tensor.clone() for tensor in step(example)]  # XLA merges repeats
        is_written = native._check_tensor_need_materialization(state)
        for buffer, is_donated in zip(buffers, [*is_written, False], strict=True):
            native._set_buffer_donation(buffer, is_donated)
        written = list(compress(state, is_written))
        input_ids, traced = native._get_tensors_xla_device_data_node(written + samples)
        with _donating():
            key = native._get_graph_hash(written + samples)
            native._xla_warm_up_cache(written + samples, [])

    # The other inputs are weights and constants, which stay as they were traced.
    live = dict(zip(argument_ids, [*state, example], strict=True))
    inputs = [live.get(i, tensor) for i, tensor in zip(input_ids, traced, strict=True)]

    def program(packed: Tensor) -> Samples:
        outputs = native._run_cached_graph(key, [packed if x is example else x for x in inputs])
        _replace(written, outputs[: len(written)])
        return Samples(*outputs[len(written) :])

    return program


def _replace(tensors: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
    for tensor, buffer in zip(tensors, buffers, strict=True):
        native._replace_xla_tensor(tensor, buffer)


@contextmanager
def _no_fallbacks() -> Iterator[None]:
    """The host would compute such an op once, from the example, and its result never change."""
    before = {op: metrics.counter_value(op) for op in metrics.executed_fallback_ops()}
    yield
    ops = [o for o in metrics.executed_fallback_ops() if metrics.counter_value(o) != before.get(o)]
    if ops:
        raise RuntimeError(f"XLA cannot run {', '.join(ops)}")


@contextmanager
def _donating() -> Iterator[None]:
    before = native._xla_get_enable_alias_with_buffer_donor_config()
    native._xla_set_enable_alias_with_buffer_donor_config(True)
    try:
        yield
    finally:
        native._xla_set_enable_alias_with_buffer_donor_config(before)
