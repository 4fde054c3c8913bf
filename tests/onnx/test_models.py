"""Published models beside the CPU backend, and tiny ones beside transformers."""

import numpy as np
import pytest

from ferrule import LLM, SamplingParams
from tests.models.test_families import VOCAB_SIZE, assert_right
from tests.pooling import tiny
from tests.support.hub import SMOL, model_folder
from tests.support.logprobs import greedy_completions, random_prompts, small_worker
from tests.support.tiny_models import save_tiny
from tests.vision import reference
from tests.vision import tiny as vision

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "def fibonacci(n):", f"Count with me: {[*range(14)]}"]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=24, logprobs=0),
    SamplingParams(seed=7, top_p=0.9, frequency_penalty=0.4, max_tokens=24, logprobs=0),
]


def num_late_compilations(llm):
    return llm.llm_engine._open_core.stats().num_late_compilations


def test_smollm2_gives_the_cpu_backends_results(record_property):
    def answers(device):
        sizes = {"max_model_len": 128, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 32}
        with LLM(model_folder(SMOL), device=device, dtype="float32", **sizes) as llm:
            results = [r for params in PARAMS for r in llm.generate(PROMPTS, params)]
            results += llm.generate(PROMPTS[0], PARAMS[0])  # in the bucket of one token
            assert num_late_compilations(llm) == 0
        outputs = [result.outputs[0] for result in results]
        logprobs = [
            row[t].logprob for o in outputs for t, row in zip(o.token_ids, o.logprobs, strict=True)
        ]
        return [list(each.token_ids) for each in outputs], np.array(logprobs)

    (tokens, logprobs), (expected_tokens, expected) = answers("onnx"), answers("cpu")
    assert tokens == expected_tokens
    error = np.abs(logprobs - expected).max()
    record_property("measured", f"SmolLM2: {len(expected)} logprobs within {error:.1e}")
    assert error < 1e-4


def test_minilm_gives_the_cpu_backends_vectors(record_property):
    def vectors(device):
        with tiny.start(tiny.MINILM, device) as llm:
            texts = [*tiny.TEXTS, "A long and winding road. " * 40]
            rows = tiny.rows([*llm.embed(texts), *llm.embed(texts[0])])
            assert num_late_compilations(llm) == 0
            return rows

    error = np.abs(vectors("onnx") - vectors("cpu")).max()
    record_property("measured", f"MiniLM: vectors within {error:.1e}")
    assert error < 1e-5


@pytest.mark.parametrize("name", ["mixtral", "gemma2", "qwen3_5", "granite4"])
def test_a_tiny_mixture_or_hybrid_matches_transformers(tmp_path, name):
    folder = save_tiny(tmp_path, name)
    with small_worker(folder, "onnx", max_num_batched_tokens=16) as worker:
        assert len(worker.info.buckets.shapes) == 2
        assert_right(folder, greedy_completions(worker, random_prompts(VOCAB_SIZE, 70, 21, 3), 8))
        assert worker.num_late_compilations() == 0


def test_an_image_reaches_the_model(tmp_path):
    folder, text, image = vision.save_idefics3(tmp_path), "a<image>b", vision.picture(40, 30)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)
    with LLM(folder, device="onnx", max_model_len=128, max_num_batched_tokens=16) as llm:
        (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": [image]}}, params)
    reference.assert_matches(result, reference.Idefics3(folder), text, [image])
