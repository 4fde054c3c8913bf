"""What a program does to the tensors around it, when it runs and when it cannot be made."""

import gc
import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from ferrule.backend import ExpertMLP, ExpertMLPSpec, Weight
from ferrule.worker.worker import Worker
from tests.support.odd_model import on_the_references, save_odd_model
from tests.support.ranks import assert_same, job, run_alone
from tests.support.tiny_models import save_tiny
from tests.support.unusual_types import TYPES, assert_runs_the_type
from tests.xla.steps import FEW, step_function


@pytest.fixture
def buffers(runtime):
    from ferrule_xla.buffers import XlaBuffers

    return XlaBuffers(runtime.torch_xla.device())


@pytest.fixture
def parts(buffers):
    from ferrule_xla import tracer

    total = buffers.zeros((4,), torch.float32)
    gain = buffers.put("gain", torch.full((1, 4), 2.0))

    def upload(*values):
        return torch.tensor(values, dtype=torch.int32).to(buffers.device)

    def step(packed):
        total.index_put_((packed[:1],), packed[1:].float(), accumulate=True)
        return dict.fromkeys(["scaled", "again"], total * gain[0])

    return tracer, total, step_function(step, {"gain": gain}, {"total": total}), upload


def test_tracing_writes_nothing_and_each_run_reads_its_own_upload(parts):
    tracer, total, step, upload = parts
    program = tracer.compile(step, upload(0, 99))
    first, second = program(upload(1, 5)), program(upload(3, 7))
    assert (first["again"].tolist(), second["scaled"].tolist()) == ([0, 10, 0, 0], [0, 10, 0, 14])
    assert total.tolist() == [0, 5, 0, 7]


def test_a_program_reads_what_was_written_to_a_weight(buffers, parts):
    tracer, _, step, upload = parts
    program = tracer.compile(step, upload(0, 99))
    buffers.write(step.weights["gain"], np.zeros(1, np.int32), torch.full((1, 4), 3.0))
    assert program(upload(1, 5))["scaled"].tolist() == [0, 15, 0, 0]


def test_buffers_of_one_size_are_each_written_in_place(runtime, buffers, parts):
    tracer, _, _, upload = parts
    state = {name: buffers.zeros((64,), torch.float32) for name in "cadb"}

    def step(packed):
        x = packed[1:].float()
        for buffer in state.values():
            buffer.index_put_((packed[:1],), x)
            x = x + buffer.sum()
        return {"x": x}

    def addresses():
        runtime.xla_model.wait_device_ops()
        return [runtime.native._unsafe_buffer_pointer(buffer) for buffer in state.values()]

    program, before = tracer.compile(step_function(step, state=state), upload(0, 9)), addresses()
    assert program(upload(1, 1))["x"].tolist() == [16]
    assert addresses() == before


def test_a_dry_run_compiles_and_writes_nothing(runtime, buffers, parts):
    _, total, step, upload = parts
    before = runtime.metrics.counter_value("UncachedCompile")
    with buffers.dry_run():
        step(upload(1, 5))
    runtime.torch_xla.sync()
    assert total.tolist() == [0] * 4
    assert runtime.metrics.counter_value("UncachedCompile") == before


def test_a_failed_compilation_leaves_the_state_for_other_programs(runtime, parts, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    tracer, total, step, upload = parts
    program = tracer.compile(step, upload(0, 99))
    program(upload(1, 5))
    with monkeypatch.context() as patch:
        patch.setattr(runtime.native, "_xla_warm_up_cache", exhausted)
        with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
            tracer.compile(step, upload(0, 99))
    program(upload(1, 1))
    assert total.tolist() == [0, 6, 0, 0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.view(torch.float32), r"aten::view_copy\.dtype"),
        (lambda x: x * x[0].item(), "a read by the host"),
        (lambda x: x * x.tolist()[0], "a read by the host"),
    ],
    ids=["fallback", "item", "tolist"],
)
def test_what_the_host_would_compute_is_refused_and_not_frozen(parts, function, cause):
    tracer, _, _, upload = parts
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"an XLA program cannot hold .*{cause}"):
            tracer.compile(step_function(lambda x: {"y": function(x)}), upload(1, 2))


def test_a_program_keeps_no_other_buffer_alive(buffers, parts):
    tracer, _, step, upload = parts
    other = buffers.zeros((3,), torch.float32)
    program, held = tracer.compile(step, upload(0, 99)), weakref.ref(other)
    assert (program(upload(1, 5))["scaled"].tolist(), other.tolist()) == ([0, 10, 0, 0], [0] * 3)
    del other
    gc.collect()
    assert held() is None


def test_any_graph_runs_with_no_late_compilation(runtime, tmp_path, monkeypatch):
    folder = save_odd_model(tmp_path, monkeypatch)
    assert_same([run_alone(job(folder, device="xla", options=FEW))], on_the_references(folder))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_transformers_own_models_run(runtime, tmp_path, model_type):
    assert_runs_the_type(tmp_path, model_type, device="xla", options=FEW)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5"])
def test_a_deeper_model_compiles_nothing_more(runtime, tmp_path, name):
    counts = []
    for depth in (4, 8):
        fields = {"num_hidden_layers": depth}
        if name == "qwen3_5":
            fields["layer_types"] = ["linear_attention", "full_attention"] * (depth // 2)
        folder = save_tiny(tmp_path / str(depth), name, **fields)
        with closing(Worker(job(folder, device="xla", options=FEW))):
            counts.append(runtime.metrics.metric_data("CompileTime")[0])
    assert counts[0] == counts[1]


def test_a_cut_program_hands_on_values_and_writes(parts):
    tracer, total, step, upload = parts

    def twice(packed):
        first, same = tracer.cut([step(packed)["scaled"], packed])
        (second,) = tracer.cut([step(same)["scaled"] + first])
        return {"first": first, "second": second}

    program = tracer.compile(replace(step, function=twice), upload(0, 99))
    assert total.tolist() == [0] * 4
    runs = [program(upload(1, 5)), program(upload(3, 1))]
    assert [[x.tolist() for x in run.values()] for run in runs] == [
        [[0, 10, 0, 0], [0, 30, 0, 0]],
        [[0, 20, 0, 2], [0, 40, 0, 6]],
    ]


def test_the_experts_loop_runs_only_the_tiles_in_use(buffers):
    from ferrule_xla.experts import LoopedExperts

    sizes = {"num_experts": 3, "num_active": 1, "hidden_size": 4, "inner_size": 1}
    tiles, matrices = torch.randn(4, 5, 4), torch.randn(3, 2, 4)
    weight = Weight(buffers.put("up", matrices.flatten(0, 1)))
    looped = LoopedExperts(ExpertMLP(ExpertMLPSpec(**sizes, activation="silu"), weight, weight))
    x, experts, count = (
        each.to(buffers.device)
        for each in (tiles, torch.tensor([2, 0, 2, 1]).int(), torch.tensor(3).int())
    )
    got = looped.matmul(x, weight, experts, count).cpu()
    torch.testing.assert_close(got[:3], tiles[:3] @ matrices[[2, 0, 2]].mT)
    assert not got[3].any()


def test_programs_that_differ_only_in_their_wiring_are_not_shared(buffers, parts):
    tracer, _, _, upload = parts
    x, y = (buffers.put("", torch.tensor([value])) for value in (2.0, 5.0))
    for other, expected in ((y, 7), (x, 4)):
        step = step_function(lambda _, other=other: {"sum": x + other, "product": x * y})
        program = tracer.compile(replace(step, weights={"x": x, "y": y}), upload(0, 0))
        assert [each.item() for each in program(upload(0, 0)).values()] == [expected, 10]
