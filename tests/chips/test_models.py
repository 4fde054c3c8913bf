"""Published models beside the CPU backend, and tiny ones beside transformers."""

import numpy as np
import pytest

from ferrule import LLM, SamplingParams
from ferrule.backend import Options
from ferrule.worker.discovery import create_backend, discover
from tests.models.test_families import VOCAB_SIZE, assert_right
from tests.pooling import tiny
from tests.support.hub import SMOL, model_folder
from tests.support.logprobs import greedy_completions, random_prompts, small_worker
from tests.support.tiny_models import save_tiny
from tests.training.policies import Policy, answers
from tests.training.test_logprobs import assert_processed_as_transformers_does
from tests.vision import reference
from tests.vision import tiny as vision

PROMPTS = ["The capital of France is", "def fibonacci(n):", f"Count with me: {[*range(14)]}"]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=24, logprobs=0),
    SamplingParams(seed=7, top_p=0.9, frequency_penalty=0.4, max_tokens=24, logprobs=0),
]

OPTIONS = {
    "gpt_oss": "attention_sinks",
    "llama4": "chunked_attention",
    "deepseek_v3": "latent_attention",
}

beside_the_cpu = pytest.mark.skipif(
    "cpu" not in {each.name for each in discover()}, reason="needs the CPU backend"
)


def needs(chip, feature):
    if feature not in create_backend(chip.device, Options())[1].features:
        pytest.skip(f"{chip.device} does not declare {feature}")


@beside_the_cpu
def test_smollm2_gives_the_cpu_backends_results(chip, record_property):
    def start(device):
        sizes = {"max_model_len": 128, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 32}
        return LLM(model_folder(SMOL), device=device, dtype="float32", **sizes)

    def answers(llm):
        results = [r for params in PARAMS for r in llm.generate(PROMPTS, params)]
        results += llm.generate(PROMPTS[0], PARAMS[0])  # in the bucket of one token
        outputs = [result.outputs[0] for result in results]
        logprobs = [
            row[t].logprob for o in outputs for t, row in zip(o.token_ids, o.logprobs, strict=True)
        ]
        return [list(each.token_ids) for each in outputs], np.array(logprobs)

    with start("cpu") as llm:
        expected_tokens, expected = answers(llm)
    with start(chip.device) as llm, chip.compiling_nothing():
        tokens, logprobs = answers(llm)
    assert tokens == expected_tokens
    error = np.abs(logprobs - expected).max()
    record_property("measured", f"SmolLM2 on {chip.device}: logprobs within {error:.1e}")
    assert error < 1e-4


@beside_the_cpu
def test_minilm_gives_the_cpu_backends_vectors(chip, record_property):
    def vectors(llm):
        texts = [*tiny.TEXTS, "A long and winding road. " * 40]
        return tiny.rows([*llm.embed(texts), *llm.embed(texts[0])])

    with tiny.start(tiny.MINILM, "cpu") as llm:
        expected = vectors(llm)
    with tiny.start(tiny.MINILM, chip.device) as llm, chip.compiling_nothing():
        error = np.abs(vectors(llm) - expected).max()
    record_property("measured", f"MiniLM on {chip.device}: vectors within {error:.1e}")
    assert error < 1e-5


@pytest.mark.quick("hpu-lazy", "xla")
def test_a_tiny_encoder_matches_transformers(chip, tmp_path):
    model = tiny.save(tmp_path, "mpnet")
    with (
        tiny.start(tmp_path, chip.device, max_num_batched_tokens=256) as llm,
        chip.compiling_nothing(),
    ):
        got = tiny.rows(llm.embed(tiny.TEXTS))
    expected = [tiny.forward(model, text).mean(0) for text in tiny.TEXTS]
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.quick("xla")) for name in ("mixtral", "qwen3_5")),
        *("gemma2", "granite4", "gemma4_moe", *OPTIONS),
    ],
)
def test_a_tiny_model_matches_transformers(chip, tmp_path, name):
    """The first prompt is longer than a chunk of a scan."""
    needs(chip, OPTIONS.get(name, "sliding_window"))
    folder, prompts = save_tiny(tmp_path, name), random_prompts(VOCAB_SIZE, 70, 21, 3)
    with small_worker(folder, chip.device) as worker, chip.compiling_nothing():
        completions = greedy_completions(worker, prompts, 8)
        assert worker.num_late_compilations() == 0
    assert_right(folder, completions)


@pytest.mark.quick("onnx", "jax")
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_the_memory_profile_drops_no_bucket(chip, tmp_path, monkeypatch, caplog, name):
    """It sizes the cache by default, and the other tests here give a size."""
    monkeypatch.setattr("ferrule.worker.start_up.compile_buckets", lambda _, buckets, **__: buckets)
    sizes = {"num_blocks": None, "max_model_len": 32, "max_num_batched_tokens": 8}
    with small_worker(save_tiny(tmp_path, name), chip.device, **sizes) as worker:
        assert "dropped" not in caplog.text
        assert any(shape.max_query_len > 1 for shape in worker.info.buckets.shapes)


@pytest.mark.quick("xla")
def test_an_update_gives_a_fresh_engines_answers_and_compiles_nothing(chip, tmp_path):
    needs(chip, "weight_updates")
    old = Policy(save_tiny(tmp_path / "old", "mixtral"))
    new = old.trained(tmp_path / "new")
    gates = {name: x for name, x in new.tensors.items() if ".w1." in name}
    with old.start(device=chip.device) as llm, chip.compiling_nothing():
        before = answers(llm)
        llm.update_weights(new.tensors)
        llm.update_weights(gates)  # which must leave the rows between them alone
        after = answers(llm)
    assert after == new.answers(device=chip.device) != before


def test_processed_logprobs_are_those_of_transformers(chip, tmp_path):
    needs(chip, "processed_logprobs")
    assert_processed_as_transformers_does(Policy(save_tiny(tmp_path, "qwen2")), device=chip.device)


def test_an_image_reaches_the_model(chip, tmp_path):
    needs(chip, "images")
    folder, text, image = vision.save_idefics3(tmp_path), "a<image>b", vision.picture(40, 30)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 32}
    with LLM(folder, device=chip.device, dtype="float32", **sizes) as llm, chip.compiling_nothing():
        (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": [image]}}, params)
    reference.assert_matches(result, reference.Idefics3(folder), text, [image])
