"""Ranks in processes of their own agree on a hybrid's runs of blocks, and move them together."""

from pathlib import Path

import pytest

from ferrule import LLM, SamplingParams
from tests.support.logprobs import random_prompts
from tests.support.tiny_models import save_tiny

pytestmark = pytest.mark.slow

OPTIONS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 256}
OPTIONS |= {"max_num_batched_tokens": 32, "max_num_seqs": 8, "block_size": 16}
PARAMS = SamplingParams(max_tokens=5, seed=0, ignore_eos=True)


@pytest.mark.parametrize(
    ("sizes", "num_layers", "is_elastic"),
    [
        ({"tensor_parallel_size": 2}, 4, True),
        ({"pipeline_parallel_size": 2}, 4, True),
        ({"pipeline_parallel_size": 2}, 2, False),  # each stage has only one kind of layer
    ],
)
def test_they_answer_as_one_rank_does(tmp_path, monkeypatch, sizes, num_layers, is_elastic):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    folder = save_tiny(tmp_path, "qwen3_5", num_hidden_layers=num_layers)
    overlaid = {"worker_extension_cls": "tests.support.overlaid.Extension"}
    with LLM(folder, **OPTIONS, **sizes, **overlaid, kv_cache_memory_bytes=100_000) as llm:
        core = llm.llm_engine._core
        assert bool(core.info.blocks_per_slot) == is_elastic
        prompts = random_prompts(250, core.info.num_blocks * 16 - 5, 40, *range(3, 12))
        outputs = llm.generate(prompts[:1], PARAMS, use_tqdm=False)
        assert (core._scheduler.states.num_slots == 2) == is_elastic
        outputs += llm.generate(prompts[1:], PARAMS, use_tqdm=False)
        assert core._scheduler.states.num_slots > 2
    with LLM(folder, **OPTIONS, num_gpu_blocks_override=64) as llm:
        expected = llm.generate(prompts, PARAMS, use_tqdm=False)
    assert [x.outputs[0].token_ids for x in outputs] == [x.outputs[0].token_ids for x in expected]
