"""Published models beside the CPU backend, and tiny ones beside transformers."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest

from ferrule import LLM, SamplingParams
from tests.models.test_families import VOCAB_SIZE, assert_right
from tests.onnx.test_models import PARAMS, PROMPTS
from tests.pooling import tiny
from tests.support.hub import SMOL, model_folder
from tests.support.logprobs import greedy_completions, random_prompts, small_worker
from tests.support.tiny_models import save_tiny
from tests.vision import reference
from tests.vision import tiny as vision

pytestmark = pytest.mark.slow


@pytest.fixture
def compiling_nothing():
    """By XLA's own count, so it sees what the backend does not know that it compiled."""
    events = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    @contextmanager
    def watch():
        assert events, "start-up compiles, so this listens in the wrong place"
        before = len(events)
        yield
        assert len(events) == before

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield watch
    jax.monitoring.unregister_event_duration_listener(listen)


def test_smollm2_gives_the_cpu_backends_results(compiling_nothing, record_property):
    def answers(device):
        sizes = {"max_model_len": 128, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 32}
        with (
            LLM(model_folder(SMOL), device=device, dtype="float32", **sizes) as llm,
            compiling_nothing(),
        ):
            outputs = [r.outputs[0] for params in PARAMS for r in llm.generate(PROMPTS, params)]
        logprobs = [
            row[t].logprob for o in outputs for t, row in zip(o.token_ids, o.logprobs, strict=True)
        ]
        return [list(each.token_ids) for each in outputs], np.array(logprobs)

    (tokens, logprobs), (expected_tokens, expected) = answers("jax"), answers("cpu")
    assert tokens == expected_tokens
    error = np.abs(logprobs - expected).max()
    record_property("measured", f"SmolLM2: {len(expected)} logprobs within {error:.1e}")
    assert error < 1e-4


def test_minilm_gives_the_cpu_backends_vectors(compiling_nothing, record_property):
    def vectors(device):
        with tiny.start(tiny.MINILM, device) as llm, compiling_nothing():
            texts = [*tiny.TEXTS, "A long and winding road. " * 40]
            return tiny.rows([*llm.embed(texts), *llm.embed(texts[0])])

    error = np.abs(vectors("jax") - vectors("cpu")).max()
    record_property("measured", f"MiniLM: vectors within {error:.1e}")
    assert error < 1e-5


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5", "granite4"])
def test_a_tiny_mixture_or_hybrid_matches_transformers(tmp_path, compiling_nothing, name):
    folder = save_tiny(tmp_path, name)
    with small_worker(folder, "jax", max_num_batched_tokens=16) as worker, compiling_nothing():
        assert_right(folder, greedy_completions(worker, random_prompts(VOCAB_SIZE, 70, 21, 3), 8))


def test_an_image_reaches_the_model(tmp_path, compiling_nothing):
    folder, text, image = vision.save_idefics3(tmp_path), "a<image>b", vision.picture(40, 30)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 32}
    with LLM(folder, device="jax", dtype="float32", **sizes) as llm, compiling_nothing():
        (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": [image]}}, params)
    reference.assert_matches(result, reference.Idefics3(folder), text, [image])
