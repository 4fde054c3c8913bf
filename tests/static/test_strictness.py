"""The static backend is of use only if it really fails where a static-shape chip would."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ferrule.backend import Buckets, Options, Shape
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.scenarios import Traffic
from ferrule.conformance.target import part_setup
from ferrule.conformance.tiny_models import LLAMA
from ferrule.worker.protocol import SamplerSettings
from ferrule_static.backend import StaticBackend
from tests.support.logprobs import small_worker
from tests.support.tiny_models import save_quick_llama

EXAMPLE = torch.arange(4, dtype=torch.int32)


def compiled(step):
    backend = StaticBackend(Options())
    return backend.graphs(part_setup(backend)).compile(step, Shape(4, 1, 4, 1, 1), EXAMPLE)


def test_a_program_takes_new_values_of_its_own_shape_only():
    program = compiled(lambda x: (x.float() * 2).argmax().int() + x)
    assert program(EXAMPLE.flip(0)).tolist() == [3, 2, 1, 0]
    with pytest.raises(RuntimeError, match="upload of 3 values is outside the warm-up list"):
        program(EXAMPLE[:3])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[x > 1],
        lambda x: x[: x.tolist()[0] + 1],
        lambda x: x + x.tolist()[0],
        lambda x: x + 1 if x.tolist()[0] else x,
        lambda x: x if x.tolist()[0] else x + 1,
    ],
    ids=["mask", "slice", "constant", "more-operations", "fewer-operations"],
)
def test_a_step_that_changes_with_its_values_fails(step):
    program = compiled(step)
    with pytest.raises(RuntimeError, match="outside the warm-up list"):
        program(EXAMPLE + 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x.long() + 1, "int64"),
        (lambda x: x.long().mul_(3), "int64"),
        (lambda x: x.sum(), "int64"),
        (lambda x: x.cumsum(0), "int64"),
        (lambda x: x.argmax() >> 1, "int64"),
        (lambda x: torch.arange(len(x)), "int64"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.float().sum(dtype=torch.float64), "float64"),
        (lambda x: x * torch.from_numpy(np.ones(4)), "float64"),
        (lambda x: x[0].item(), "makes the host wait"),
        (lambda x: x.nonzero(), "makes the host wait"),
    ],
)
def test_wide_types_and_reading_back_do_not_compile(step, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(step)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = save_quick_llama(tmp_path_factory.mktemp("llama"))
    with small_worker(folder, "static", max_model_len=90, max_num_batched_tokens=32) as worker:
        yield worker


def test_a_step_with_no_compiled_program_fails(worker, monkeypatch):
    monkeypatch.setattr(worker, "info", replace(worker.info, buckets=Buckets(eager=True)))
    with pytest.raises(RuntimeError, match=r"5 tokens .* did not go through a compiled program"):
        complete(new_engine(worker), [Traffic(worker, "eager").request(5, 1)])


def test_decoding_to_max_model_len_stays_in_the_warm_up_list(worker, monkeypatch):
    """In vllm-gaudi#1376 decodes outgrew the last bucket, and each new size was compiled."""
    buckets, execute = set(), worker.execute
    monkeypatch.setattr(worker, "execute", lambda s: buckets.add(s.layout.bucket) or execute(s))
    traffic, greedy = Traffic(worker, "to the end"), SamplerSettings(temperature=0)
    requests = [traffic.request(length, None, settings=greedy) for length in (30, 47, 48, 60)]
    completions = complete(new_engine(worker), requests)

    assert buckets <= set(worker.info.buckets.shapes)
    assert {bucket.max_seq_blocks for bucket in buckets if bucket.max_query_len == 1} == {4, 6}
    assert worker.num_late_compilations() == 0
    for each in completions:
        assert len(each.request.prompt_ids) + len(each.output_ids) == 90
        unpadded = ReferenceModel(LLAMA).logprobs(each.input_ids).argmax(1)
        assert each.output_ids == unpadded[-len(each.output_ids) :].tolist()
