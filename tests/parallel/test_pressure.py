"""Real ranks and stages, through all that makes a scheduler take work back."""

import pytest

from ferrule import LLM, SamplingParams
from tests.vision.tiny import ask, picture, save_phi3v

TIGHT = {
    "device": "cpu",
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_batched_tokens": 24,
    "num_gpu_blocks_override": 16,
}


def answers(folder, **sizes):
    chats = [ask("What?", picture(90, 60, seed)) for seed in (0, 1, 0)] + [ask("Why?")]
    params = SamplingParams(n=2, seed=5, max_tokens=90, ignore_eos=True)
    with LLM(str(folder), **TIGHT, **sizes) as llm:
        engine = llm.llm_engine
        engine.add_request("dropped", {"prompt_token_ids": list(range(5, 150))}, params)
        engine.step()
        engine.abort_request("dropped")
        outputs = llm.chat(chats, params, use_tqdm=False)
        assert engine._open_core.stats().num_preemptions
    return [sample.token_ids for output in outputs for sample in output.outputs]


@pytest.mark.slow
def test_images_aborts_preemption_and_the_rope_switch_in_a_pipeline(tmp_path):
    save_phi3v(tmp_path)
    assert answers(tmp_path, tensor_parallel_size=2, pipeline_parallel_size=2) == answers(tmp_path)
