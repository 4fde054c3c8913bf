"""What the processor can show of several chips: a pipeline, and a program that holds a sum."""

from types import SimpleNamespace

import pytest
import torch

from ferrule.backend import Options, Placement
from tests.support.ranks import assert_same, job, run_alone, run_split
from tests.support.tiny_models import save_quick_llama
from tests.xla.steps import FEW, step_function


def test_two_stages_answer_as_one_does(runtime, tmp_path):
    config = job(save_quick_llama(tmp_path), device="xla", options=FEW)
    assert_same(run_split({"llama": config}, num_stages=2)["llama"], run_alone(config))


def test_a_program_can_hold_a_sum_and_a_gather(runtime, monkeypatch):
    """This process is rank 1 of 2, and the runtime has no other: so that one's part is zero."""
    from ferrule_xla import tracer
    from ferrule_xla.ranks import XlaCollectives

    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")
    monkeypatch.setattr(torch.distributed, "new_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    device = runtime.torch_xla.device()
    options = Options(placement=Placement(tensor_rank=1, tensor_size=2))
    collectives = XlaCollectives(SimpleNamespace(options=options))

    @step_function
    def step(packed):
        (summed,) = tracer.cut([collectives.all_reduce(packed.float())])
        gathered = collectives.all_gather(summed)
        assert runtime.native._get_xla_tensors_hlo([gathered]).count(" all-reduce(") == 1
        return {"all": gathered}

    for _ in range(2):
        program = tracer.compile(step, torch.zeros(2, dtype=torch.int32).to(device))
        for values in ([1, 2], [3, 4]):
            outputs = program(torch.tensor(values).int().to(device))
            assert outputs["all"].tolist() == [[0, 0], values]


def test_tensor_parallelism_on_the_processor_is_refused(runtime):
    from ferrule_xla.backend import XlaBackend

    with pytest.raises(ValueError, match="tensor_parallel_size must be 1"):
        XlaBackend(Options(placement=Placement(tensor_size=2)))
