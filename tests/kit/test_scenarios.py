"""A scenario that fails to bring about what it is named for would blame a sound backend."""

from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule.backend import Backend
from ferrule.conformance import scenarios
from ferrule.worker.protocol import StepResult
from tests.support.simulator import make_info


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize("windows", [(None,), (21, None)])
@pytest.mark.parametrize("block_size", Backend.block_sizes)
def test_a_sequence_is_preempted_at_every_block_size(monkeypatch, block_size, windows, overlap):
    def execute(step):
        return lambda: StepResult(np.zeros(len(step.sample_rows), np.int32), None)

    no_logprobs = partialmethod(scenarios.Traffic.request, logprobs=None)
    monkeypatch.setattr(scenarios.Traffic, "request", no_logprobs)
    sizes = {"block_size": block_size, "max_model_len": 4 * block_size, "budget": 128}
    info = make_info(windows=windows, overlap=overlap, **sizes)
    worker = SimpleNamespace(info=info, execute=execute, num_late_compilations=int)
    assert scenarios.preempted(worker)  # it raises if none was
