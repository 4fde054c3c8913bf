"""Turning a step into an XLA program, which then runs with no Python in it.

Left to itself torch_xla traces every step anew, and a failed compilation loses each tensor that
the step wrote. Here a step is traced once, and its writes are taken back before it compiles.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

from torch import Tensor

from ferrule.backend import Program, StepFunction

from .runtime import metrics, native, torch_xla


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
    arguments = [*step.buffers.values(), example]
    with tracing(arguments):
        argument_ids, contents = native._get_tensors_xla_device_data_node(arguments)
        with _on_the_device():
            outputs = {name: x.clone() for name, x in step(example).items()}  # XLA merges repeats
        is_written = native._check_tensor_need_materialization(arguments)
        for content, is_donated in zip(contents, is_written, strict=True):
            native._set_buffer_donation(content, is_donated)
        live, names = dict(zip(argument_ids, arguments, strict=True)), list(outputs)
        donated = dict(compress(live.items(), is_written))
        # XLA pairs donated inputs with results of their size in order, and copies if they differ.
        order, _ = native._get_tensors_xla_device_data_node([*outputs.values(), *donated.values()])
        written = [donated[i] for i in sorted(donated, key=[*order, *donated].index)]
        results = [*outputs.values(), *written]
        input_ids, traced = native._get_tensors_xla_device_data_node(results)
        with _donating():
            key = native._get_graph_hash(results)
            native._xla_warm_up_cache(results, [])

    # The other inputs are constants, which stay as they were traced.
    inputs = [live.get(i, tensor) for i, tensor in zip(input_ids, traced, strict=True)]

    def program(packed: Tensor) -> dict[str, Tensor]:
        results = native._run_cached_graph(key, [packed if x is example else x for x in inputs])
        _replace(written, results[len(names) :])
        return dict(zip(names, results, strict=False))

    return program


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
