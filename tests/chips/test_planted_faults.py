"""The faults that conformance finds in the portable parts, planted in each backend's own."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ferrule.backend import Attention, Buffers, Graph, Options, Sampler
from ferrule.backend.graph.lowering import lower_graph
from ferrule.backend.static.scans import ChunkedScan, StaticConv
from ferrule.conformance import Target, Unsupported, recurrent_checks
from ferrule.conformance.target import part_setup
from ferrule.worker.discovery import create_backend
from ferrule.worker.units import dtype_name
from ferrule_static.backend import StaticBackend
from ferrule_static.graphs import StrictGraphs
from tests.conformance.faults import BY_NAME, FAULTS, LOWERINGS, RECURRENT_FAULTS, misreads_rows

pytestmark = pytest.mark.usefixtures("unshared_builds")


def pads_into_block_one(plan, self, layout):
    arrays = plan(self, layout)
    for name in arrays:
        if name.startswith(("slots", "writes")):
            arrays[name][..., len(layout.positions) :] = layout.block_size
    return arrays


def reads_the_first_group(plan, self, layout):
    tables = layout.block_tables
    return plan(self, replace(layout, block_tables=np.broadcast_to(tables[:1], tables.shape)))


def masks_only_scores(attend, self, query, key, value, cache, spec, batch):
    return attend(self, query, key, value, cache, spec, batch) + 0 * cache.sum()


def leaves_ones(allocate, self, *args):
    cache = allocate(self, *args)
    self.setup.buffers.write(cache, np.zeros(1, np.int32), torch.ones(1, dtype=cache.dtype))
    return cache


def adds_to_the_old_row(write_row, self, table, row, values):
    old = vars(self).setdefault("old_rows", {})
    values = old[id(table), row] = values + old.get((id(table), row), 0)
    write_row(self, table, row, values)


def replays_stale_inputs(compile, self, step, bucket, example):
    def forgetful(packed):
        return step(torch.cat((0 * packed[: bucket.num_tokens], packed[bucket.num_tokens :])))

    return compile(self, replace(step, function=forgetful), bucket, example)


# In place of those that know how the default keeps its plan, or compute outside a program.
PORTABLE = {
    "write-is-lost": (Buffers, "write", lambda *_: None),
    "write-into-padding": (Attention, "plan", pads_into_block_one),
    "nan-leaks": (Attention, "attend", masks_only_scores),
    "wrong-group": (Attention, "plan", reads_the_first_group),
    "cache-not-zeroed": (Attention, "allocate", leaves_ones),
    "mask-over-old-bias": (Sampler, "_write_row", adds_to_the_old_row),
    "stale-graph-inputs": (StrictGraphs, "compile", replays_stale_inputs),
}
NO_FAULT_ON = {
    "nan-leaks": {"hpu"},  # it stores no NaN
    "int64-everywhere": {"onnx", "jax", "xla"},  # their compilers take it
}


def opened(chip):
    return create_backend(chip.device, Options())[1]


def assert_found(chip, name, message):
    """In the backend's first dtype if it lacks the check's. Sizes in the message may differ."""
    dtypes = [dtype_name(dtype) for dtype in opened(chip).dtypes]
    name = re.sub(r"b?float\d\d", lambda dtype: dtype[0] if dtype[0] in dtypes else dtypes[0], name)
    with Target(chip.device) as target:
        try:
            with pytest.raises(AssertionError, match=re.sub(r"\d{4,}", r"\\d+", message)):
                BY_NAME[name].run(target)
        except Unsupported as reason:
            pytest.skip(str(reason))


def plant_in_lower(monkeypatch, chip, fault):
    """The backend lowers what `fault`, another `lower`, has made of the graph."""
    kind = type(opened(chip))

    def lower(self, module, setup, real=kind.lower):
        if not isinstance(module, Graph):
            return real(self, module, setup)
        faulty = lower_graph(module, partial(fault, self, setup=setup))
        return lower_graph(faulty, partial(real, self, setup=setup))

    monkeypatch.setattr(kind, "lower", lower)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_part_is_found(chip, monkeypatch, fault):
    if chip.device in NO_FAULT_ON.get(fault, ()):
        pytest.skip(f"that is no fault on {chip.device}")
    planted, (check, message) = FAULTS[fault]
    owner, method, wrapper = PORTABLE.get(fault, planted)
    if owner is StaticBackend:
        plant_in_lower(monkeypatch, chip, partial(wrapper, None))
    else:
        parts = {Attention: "attention", StrictGraphs: "graphs"}
        backend = opened(chip)
        if owner is Buffers:
            owner = type(backend.buffers())
        elif owner in parts:
            owner = type(getattr(backend, parts[owner])(part_setup(backend)))
        elif method == "sample":
            owner = type(backend.sampler(part_setup(backend)))
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args: wrapper(original, *args))
    assert_found(chip, check, message)


@pytest.mark.parametrize("fault", RECURRENT_FAULTS)
def test_a_fault_in_a_scan_is_found(chip, monkeypatch, fault):
    (kind, faulty), (layer, message) = RECURRENT_FAULTS[fault]
    recurrent_checks._expected(layer)  # it is kept, and so stays sound
    monkeypatch.setattr(kind, "forward", lambda *args, real=kind.forward: faulty(real, *args))
    for kernel in (StaticConv, ChunkedScan):

        def forward(self, *inputs, kernel=kernel, real=kernel.forward):
            *own, batch = inputs

            def sound(op, *given):
                return real(kernel(op), *given[:-1], replace(batch, state_table=given[-1]))

            return faulty(sound, self._op, *own, batch.state_table)

        monkeypatch.setattr(kernel, "forward", forward)
    if (chip.device, fault) == ("onnx", "state-forgotten"):  # its steps are shorter
        message = "token 4 of a prompt in chunks"
    assert_found(chip, f"recurrent/{layer}/bfloat16", message)


@pytest.mark.parametrize("name", LOWERINGS)
def test_a_field_that_lower_ignores_is_found(chip, monkeypatch, name):
    if LOWERINGS[name] is misreads_rows:  # `lower` cannot compute with a handle
        kind = type(opened(chip).buffers())

        def put(self, name, tensor, real=kind.put):
            is_quantised = tensor.itemsize == 1 and tensor.ndim == 2
            return real(self, name, torch.cat((tensor[1:], tensor[:1])) if is_quantised else tensor)

        monkeypatch.setattr(kind, "put", put)
    else:
        plant_in_lower(monkeypatch, chip, LOWERINGS[name])
    assert_found(chip, f"lower/{name}", r"(?s)off by [\d.]+% .* a Llama with \{.*only_uses")
