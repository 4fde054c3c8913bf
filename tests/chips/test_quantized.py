"""Quantised weights stay packed on the chip, and answer as the dense ones that they stand for."""

import gc
from contextlib import closing
from types import SimpleNamespace

import pytest

from ferrule.worker.worker import Worker
from tests.gguf.files import save_with_its_values
from tests.support.ranks import assert_same, exercise, job, run_alone
from tests.support.tiny_models import save_tiny
from tests.training.policies import Policy, answers
from tests.weights.loading import loaded, values_of
from tests.weights.writers import FORMATS, save_quantized

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 2}
FEW_BUCKETS = {
    "hpu": {"decode_bs_bucket_min": 4, "decode_bs_bucket_max": 4, "prompt_query_bucket_max": 32},
    "xla": {"decode_buckets": [4], "token_buckets": [32]},
    "jax": {},
}


@pytest.fixture
def start(chip):
    if chip.device not in FEW_BUCKETS:
        pytest.skip(f"{chip.device} dequantises weights as they load")

    def start(model, quantization=None, **options):
        options = {"backend_options": FEW_BUCKETS[chip.device] | options}
        options["quantization"] = quantization
        return closing(Worker(job(model, device=chip.device, options=options)))

    return start


def save_dense(folder, model, **fields):
    fields |= {"moe_intermediate_size": 128} if model == "qwen3_moe" else {}
    return save_tiny(folder / "dense", model, **SIZES | fields)


def save(folder, model, name, **fields):
    return save_quantized(save_dense(folder, model, **fields), folder, FORMATS[name])


def assert_answers_as(chip, running, dense):
    """That runs on the host, with no decoding."""
    with running as worker, chip.compiling_nothing():
        outcome = exercise(worker)
    assert_same([outcome], run_alone(job(dense, device="static")))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        pytest.param("qwen3_moe", "awq", marks=pytest.mark.quick("hpu-lazy", "xla")),
        pytest.param("qwen3_moe", "fp8-by-block", marks=pytest.mark.quick("xla")),
        pytest.param("qwen2", "gptq-desc-act", marks=pytest.mark.quick("xla")),
        *(("qwen3_moe", name) for name in ("mxfp4", "nvfp4")),
        *(("qwen2", name) for name in ("gptq-dynamic", "fp8-by-tensor", "compressed-fp8-by-row")),
    ],
)
def test_a_checkpoint(chip, start, tmp_path, model, name):
    stored, meant = save(tmp_path, model, name)
    assert_answers_as(chip, start(stored), meant)


@pytest.mark.parametrize("kinds", ["Q4_K Q6_K Q8_0 Q5_K Q4_0", "IQ4_XS Q2_K Q3_K IQ2_XS Q5_0"])
def test_a_gguf_file(chip, start, tmp_path, kinds):
    stored, meant = save_with_its_values(tmp_path, kinds)
    assert_answers_as(chip, start(stored), meant)


@pytest.mark.quick("xla")
@pytest.mark.parametrize(("name", "bits"), [("awq", 4.25), ("fp8 at load", 8.25)])
def test_the_chip_holds_only_the_packed_bytes(chip, start, tmp_path, name, bits):
    def held(*args, **options):
        gc.collect()
        before = chip.held()
        with start(*args, **options):
            gc.collect()
            return chip.held() - before

    if name in FORMATS:
        folder, _ = save(tmp_path, "qwen3_moe", name)
        saved = held(folder, dequantize=True) - held(folder)
    else:
        folder = save_dense(tmp_path, "qwen3_moe")
        saved = held(folder) - held(folder, "fp8")
    graph = loaded(folder)
    nodes = [x for x in graph.nodes if x.layer is not None and not x.name.endswith(".gate")]
    num_values = len(values_of(SimpleNamespace(nodes=nodes)))
    assert saved == pytest.approx(num_values * (32 - bits) / 8, rel=0.005)


@pytest.mark.quick("xla")
def test_a_deeper_model_compiles_nothing_more(chip, start, tmp_path):
    if chip.device == "jax":
        pytest.skip("its program is the whole model")
    counts = []
    for depth in (2, 4):
        with start(save(tmp_path / str(depth), "qwen3_moe", "awq", num_hidden_layers=depth)[0]):
            counts.append(chip.count())
    assert counts[0] == counts[1]


def test_an_update_is_rounded_as_a_fresh_engines_weights_are(chip, start, tmp_path):
    old = Policy(save_dense(tmp_path, "qwen3_moe"))
    new, settings = old.trained(tmp_path / "new"), {"device": chip.device, "quantization": "fp8"}
    with old.start(**settings) as llm, chip.compiling_nothing():
        before = answers(llm)
        llm.update_weights(new.tensors)
        after = answers(llm)
    assert after == new.answers(**settings) != before
