"""SmolLM2 on the stand-in, against transformers in float64."""

from contextlib import closing

import numpy as np
import pytest
import torch

from ferrule.backend import Options
from ferrule.conformance.scenarios import SCENARIOS
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.worker import Worker
from tests.support.hub import SMOL, model_folder
from tests.support.logprobs import greedy_completions, transformers_rows

pytestmark = pytest.mark.xdist_group("hpu-smol")


@pytest.fixture(scope="module")
def worker(shared_gaudi, request):
    dtype, budget = getattr(request, "param", ("float32", 32))
    options = {"decode_bs_bucket_min": 4, "decode_bs_bucket_max": 4, "decode_block_bucket_max": 6}
    config = WorkerConfig(
        source=ModelSource(str(model_folder(SMOL))),
        device="hpu",
        options=Options(backend_options=options),
        dtype=dtype,
        max_model_len=3 * 128 - 3,
        max_num_seqs=4,
        max_num_batched_tokens=budget,
        max_logprobs=-1,
        num_blocks=24,
        show_progress=False,
    )
    with closing(Worker(config)) as worker:
        yield worker


def verify(worker, completions):
    """Conformance's rule: three times plain PyTorch's own error, and at least 2e-4."""
    expected = transformers_rows(model_folder(SMOL), completions, torch.float64)
    plain = transformers_rows(model_folder(SMOL), completions, getattr(torch, worker.info.dtype))
    tolerance = max(3 * (plain - expected).abs().max(), 2e-4)
    parts = expected.split([len(each.input_ids) for each in completions])
    for each, rows in zip(completions, parts, strict=True):
        got = torch.from_numpy(np.stack(each.rows))
        assert (got - rows[-len(got) :]).abs().max() <= tolerance
    assert worker.num_late_compilations() == 0


def test_prompts_and_decodes(worker):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_folder(SMOL) / "tokenizer.json"))
    texts = ["The capital of France is", "Count with me: " + ", ".join(map(str, range(12)))]
    completions = greedy_completions(worker, [tokenizer.encode(text).ids for text in texts], 4)
    assert tokenizer.decode(completions[0].output_ids).startswith(" Paris")
    verify(worker, completions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared_gaudi", "worker"),
    # In smaller steps one sequence would end before the other could preempt it.
    [
        pytest.param(mode, (dtype, 128), id=f"{mode}-{dtype}")
        for mode in ("eager", "lazy")
        for dtype in ("bfloat16", "float32")
    ],
    indirect=True,
)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_conformance_scenarios(worker, scenario):
    verify(worker, SCENARIOS[scenario](worker))
