"""What a program does to the tensors around it, when it runs and when it cannot be made."""

import gc
import weakref

import pytest
import torch

from ferrule.backend import Samples


@pytest.fixture
def parts(runtime):
    from ferrule_xla import tracer

    device = runtime.torch_xla.device()
    total = tracer.track(torch.zeros(4, device=device))

    def upload(*values):
        return torch.tensor(values, dtype=torch.int32).to(device)

    def step(packed):
        total.index_put_((packed[:1],), packed[1:].float(), accumulate=True)
        return Samples(*[total * 2] * 5)

    return tracer, total, step, upload


def test_tracing_writes_nothing_and_each_run_reads_its_own_upload(parts):
    tracer, total, step, upload = parts
    program = tracer.compile(step, upload(0, 99))
    first, second = program(upload(1, 5)), program(upload(3, 7))
    assert (first[4].tolist(), second[0].tolist()) == ([0, 10, 0, 0], [0, 10, 0, 14])
    assert total.tolist() == [0, 5, 0, 7]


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


def test_an_op_that_the_host_would_run_is_refused_and_not_frozen(parts):
    tracer, _, _, upload = parts
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"XLA cannot run aten::view_copy\.dtype"):
            tracer.compile(lambda packed: Samples(*[packed.view(torch.float32)] * 5), upload(1, 2))


def test_a_program_does_not_keep_another_engines_state_alive(parts):
    tracer, total, step, upload = parts
    other = tracer.track(torch.ones(3, device=total.device))
    program, held = tracer.compile(step, upload(0, 99)), weakref.ref(other)
    assert (program(upload(1, 5))[0].tolist(), other.tolist()) == ([0, 10, 0, 0], [1, 1, 1])
    del other
    gc.collect()
    assert held() is None
