"""The kernels of pooling models: interpreted or on the GPU, and compiled for the real chips."""

import itertools
import json

import numpy as np
import pytest
import triton

from ferrule.conformance import CHECKS
from ferrule.models.pooling.recipe import PoolingChoices
from ferrule.weights.source import ModelSource
from ferrule.worker.pooling import PoolingWorker
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.texts import Texts, starts_of
from ferrule_cuda._gpu.chip import Chip
from ferrule_rocm._gpu.graphs import CapturedGraphs
from tests.pooling import tiny
from tests.training.test_on_kernels import replayed  # noqa: F401
from tests.triton.stand_ins import Driver, Recorded, Recorder, installed
from tests.triton.test_compile import assert_compile

QUICK = ("pooling/attention/bias", "pooling/attention/causal-window", "pooling/weighted-mean")
CLASSIFIER = "ForSequenceClassification"
ON_DEVICE = (("bert", "", "float16"), ("qwen3", "", "float16"), ("mpnet", CLASSIFIER, "float32"))
_BASE = {"vocab_size": 30_522, "num_hidden_layers": 2, "max_position_embeddings": 512}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
_LARGER = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
MODELS = {
    "minilm": {"model_type": "bert", **_MINILM},
    "reranker": {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "num_labels": 1,
        **_MINILM,
    },
    "mpnet": {"model_type": "mpnet", **_LARGER},
    "modernbert": {"model_type": "modernbert", **_LARGER},
    "qwen3": {"model_type": "qwen3", **_LARGER, "num_key_value_heads": 6},
    "gemma": {"model_type": "gemma3_text", "use_bidirectional_attention": True, **_LARGER}
    | {"num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 512},
}


def slow_unless(is_quick, *values, **options):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow], **options)


def texts_of(token_ids):
    flat, starts = (
        np.concatenate(token_ids, dtype=np.int32),
        starts_of(np.array([*map(len, token_ids)])),
    )
    return Texts(flat, 0 * flat, starts, 0 * starts[1:])


@pytest.mark.parametrize(
    "check",
    [slow_unless(c.name in QUICK, c, id=c.name) for c in CHECKS if c.capability == "pooling"],
)
def test_the_conformance_checks(target, check):
    if "bfloat16" in check.name and target.device == "Interpreted":
        pytest.skip("Triton's interpreter computes bfloat16 wrongly; pass --device cuda")
    check.run(target)


def lowered_cases():
    """All are slow in the interpreter. The GPU's suite takes few, as each compiles its kernels."""
    model_types, heads = ("bert", "mpnet", "modernbert", "qwen3"), ("", CLASSIFIER)
    for case in itertools.product(model_types, heads, ("float32", "float16")):
        marks = [pytest.mark.slow, *[pytest.mark.on_device] * (case in ON_DEVICE)]
        yield pytest.param(*case, marks=marks)


@pytest.mark.parametrize(("model_type", "head", "dtype"), list(lowered_cases()))
def test_a_lowered_model_answers_as_transformers_does(target, tmp_path, model_type, head, dtype):
    model, texts = tiny.save(tmp_path, model_type, head, num_labels=1), [*tiny.TEXTS, "long " * 20]
    outputs = [tiny.forward(model, text) for text in texts]
    expected = [x if head else x[-1] if model_type == "qwen3" else x.mean(0) for x in outputs]
    with tiny.start(tmp_path, target.device, dtype=dtype, max_num_batched_tokens=128) as llm:
        got = tiny.rows(llm.encode(texts, tiny.RAW) + llm.encode(texts[0], tiny.RAW))
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    np.testing.assert_allclose(got, [*expected, expected[0]], atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.on_device
def test_the_defaults_at_a_published_width(target, tmp_path):
    """Steps of few tokens and of many take different matmuls, and several steps overlap."""
    model = tiny.save(tmp_path, "bert", num_hidden_layers=1, **_MINILM)
    expected = tiny.unit(np.stack([tiny.forward(model, text).mean(0) for text in tiny.TEXTS]))
    with tiny.start(tmp_path, target.device, dtype="auto") as llm:
        for count in (1, 7, 3000 if target.device == "cuda" else 9):
            places = np.arange(count) % len(expected)
            got = tiny.unit(tiny.rows(llm.embed([tiny.TEXTS[place] for place in places])))
            assert (got * expected[places]).sum(1).min() >= 0.999


@pytest.mark.parametrize("can_capture", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_short_step_replays_a_graph(request, tmp_path, monkeypatch, caplog, can_capture):
    model, text = tiny.save(tmp_path, "bert", num_hidden_layers=1), tiny.TEXTS[0]
    expected = tiny.forward(model, text).mean(0)  # transformers cannot be imported on a fake GPU
    device, replays, compile = request.getfixturevalue("replayed"), [], CapturedGraphs.compile

    def counted(*args):
        assert can_capture
        program = compile(*args)
        return lambda packed: replays.append(None) or program(packed)

    monkeypatch.setattr(CapturedGraphs, "compile", counted)
    sizes = {"max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": 3}
    with tiny.start(tmp_path, device, dtype="float32", **sizes) as llm:
        got = tiny.rows(llm.encode(text, tiny.RAW))
    np.testing.assert_allclose(got, [expected], atol=1e-4, rtol=0)
    assert len(replays) == can_capture
    assert ("uncompiled" in caplog.text) != can_capture


@pytest.mark.parametrize(
    ("capability", "model", "dtype"),
    [
        slow_unless(case == (90, "minilm", "auto"), *case)
        for model in MODELS
        for case in ((90, model, "auto"), (90, model, "float32"), (80, model, "auto"))
    ],
)
def test_warm_up_meets_every_variant_and_they_compile(
    request, monkeypatch, tmp_path, capability, model, dtype
):
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver(capability))
    recorder = Recorder(Chip(num_cores=132, is_hopper=capability == 90))
    monkeypatch.setattr(Recorded, "recorder", recorder, raising=False)
    (tmp_path / "config.json").write_text(json.dumps(_BASE | MODELS[model]))
    with installed("Recorded") as device:
        source = ModelSource(str(tmp_path))
        options = {"dtype": dtype, "load_format": "dummy", "pooling": PoolingChoices("auto", {})}
        worker = PoolingWorker(WorkerConfig(source=source, device=device, **options))
    for lens in ([1], [9, 2], [33] * 3, [300], [510, 17], [3] * 200):
        worker.pool(texts_of([np.zeros(length, np.int32) for length in lens]))
    assert worker.num_late_compilations() == 0
    if not request.node.get_closest_marker("slow"):
        recorder.keep("_attend_ragged", "_pool")
        assert len(recorder.launches) == 2
    assert_compile(recorder, capability)
