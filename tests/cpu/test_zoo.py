"""Every family is one native program, whose logits depend on nothing but the sequence."""

import pytest
import torch

from ferrule_cpu.modules import NativeDecoder
from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker
from tests.support.tiny_models import TINY, TINY_MODELS, save_tiny


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_family_is_native_and_ignores_the_batch(tmp_path, monkeypatch, name):
    folder = save_tiny(tmp_path, name)
    prompts = random_prompts(TINY["vocab_size"], 60, 46, 5)  # the second crosses the rope switch

    def rows(batches, num_threads, **settings):
        monkeypatch.setenv("FERRULE_CPU_THREADS", str(num_threads))
        with small_worker(folder, "cpu", dtype="bfloat16", **settings) as worker:
            assert isinstance(worker._runner._model.decoder, NativeDecoder)
            return torch.cat([rows_of(greedy_completions(worker, each, 5)) for each in batches])

    alone = rows([[prompt] for prompt in prompts], 1)
    assert alone.isfinite().all()
    assert torch.equal(rows([prompts], 3, max_num_batched_tokens=37), alone)
