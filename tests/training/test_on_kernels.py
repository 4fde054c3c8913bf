"""Updates of what the Triton kernels read: on a GPU under its graphs, and in the interpreter."""

import pytest
import torch

from ferrule import LLM, SamplingParams
from ferrule.cli.bench.shapes import write_shape
from ferrule.worker.stowage import Stowage
from tests.support.tiny_models import save_tiny
from tests.training.policies import PROMPTS, Policy, answers
from tests.training.test_logprobs import assert_processed_as_transformers_does

pytest.importorskip("triton")

ON_A_GPU = {"device": "cuda", "dtype": "bfloat16", "gpu_memory_utilization": 0.04}
FEW_LOGPROBS = SamplingParams(temperature=0, max_tokens=3, logprobs=4, ignore_eos=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "quantization"), [("qwen3_5_moe", None), ("qwen2", "q8_0")])
def test_an_update_under_graphs(tmp_path, name, quantization):
    old = Policy(save_tiny(tmp_path / "old", name))
    new, options = old.trained(tmp_path / "new"), ON_A_GPU | {"quantization": quantization}
    with old.start(**options) as llm:
        before = answers(llm)
        llm.update_weights((name, x.cuda()) for name, x in new.parameters().items())
        after = answers(llm)
        assert llm.llm_engine._core.stats().num_late_compilations == 0
    assert after == new.answers(**options) != before


def assert_wakes_rightly(old, new, *asked, **options):
    with old.start(**options) as llm:
        before = answers(llm, *asked)
        llm.sleep()
        llm.wake_up()
        assert answers(llm, *asked) == before
        llm.sleep()
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.update_weights(new.parameters())
        llm.wake_up(["kv_cache"])
        after = answers(llm, *asked)
        assert llm.llm_engine._core.stats().num_late_compilations == 0
    with new.start(**options) as llm:
        assert after == answers(llm, *asked) != before


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "quantization"), [("qwen3_5_moe", None), ("qwen2", "q8_0")])
def test_sleep_under_graphs(tmp_path, name, quantization):
    old = Policy(save_tiny(tmp_path / "old", name))
    assert_wakes_rightly(old, old.trained(tmp_path / "new"), **ON_A_GPU, quantization=quantization)


@pytest.mark.gpu
def test_sleep_gives_the_memory_back_every_time(tmp_path, record_property):
    sizes = {"num_gpu_blocks_override": 8192, "max_model_len": 256, "max_num_seqs": 4}
    options = write_shape("llama-3.2-1b", tmp_path) | ON_A_GPU | sizes
    before, asleep = torch.cuda.memory_reserved(), []
    with LLM(**options, skip_tokenizer_init=True, hf_overrides={"num_hidden_layers": 4}) as llm:
        awake, expected = torch.cuda.memory_reserved(), answers(llm, params=FEW_LOGPROBS)
        for _ in range(10):
            llm.sleep()
            asleep.append(torch.cuda.memory_reserved())
            llm.wake_up()
        assert answers(llm, params=FEW_LOGPROBS) == expected
    freed = (awake - max(asleep)) / (awake - before)
    record_property("measured", f"sleep frees {freed:.1%} of {(awake - before) / 2**30:.1f} GiB")
    assert freed >= 0.95
    assert asleep[-1] <= asleep[1]


@pytest.mark.gpu
def test_processed_logprobs_under_graphs(old):
    assert_processed_as_transformers_does(old, device="cuda", gpu_memory_utilization=0.04)


@pytest.fixture
def interpreted():
    from tests.triton.stand_ins import installed

    with installed("Interpreted") as name:
        yield name


@pytest.fixture
def replayed(monkeypatch):
    """Its graphs read the very tensors that they were captured with."""
    from ferrule_rocm import backend, plugin
    from tests.rocm.test_backend import MI300
    from tests.support.fake_gpu import FakeGpu, offer

    offer(monkeypatch, plugin)
    monkeypatch.setattr(backend, "current_gpu", lambda: MI300)
    FakeGpu(monkeypatch, torch.cuda)
    return "rocm"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stand_in", "name", "quantization"),
    [
        ("replayed", "qwen2", None),
        ("interpreted", "qwen3_5_moe", None),
        ("interpreted", "mixtral", "fp8"),
        ("interpreted", "qwen3_moe", "q4_0"),
        ("interpreted", "qwen3", "q8_0"),
    ],
)
def test_an_update_without_a_gpu(request, tmp_path, stand_in, name, quantization):
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 2, "max_num_seqs": 1, "max_logprobs": 4}
    options = sizes | {"dtype": "float16", "quantization": quantization}
    options["device"] = request.getfixturevalue(stand_in)
    asked = {"prompt_token_ids": [5, 9]}, SamplingParams(temperature=0, max_tokens=1, logprobs=4)
    old = Policy(save_tiny(tmp_path / "old", name))
    new = old.trained(tmp_path / "new")
    gates = {name: x for name, x in new.tensors.items() if "gate_proj" in name or ".w1." in name}
    with old.start(**options) as llm:
        llm.update_weights(new.parameters())
        llm.update_weights(gates)  # which must leave the rows between them alone
        after = answers(llm, *asked)
    with new.start(**options) as llm:
        assert after == answers(llm, *asked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stand_in", "quantization"), [("replayed", None), ("interpreted", "q8_0")]
)
def test_sleep_without_a_gpu(request, tmp_path, stand_in, quantization):
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 2, "max_num_seqs": 1, "max_logprobs": 4}
    options = sizes | {"dtype": "float16", "quantization": quantization}
    asked = {"prompt_token_ids": [5, 9]}, SamplingParams(temperature=0, max_tokens=1, logprobs=4)
    old = Policy(save_tiny(tmp_path / "old", "qwen3"))
    new, device = old.trained(tmp_path / "new"), request.getfixturevalue(stand_in)
    assert_wakes_rightly(old, new, *asked, **options, device=device)


def test_stowed_memory_is_free_and_comes_back(monkeypatch):
    monkeypatch.setattr("ferrule.worker.stowage._CHUNK_BYTES", 16)
    kept, lost, stowage = torch.arange(21.0), torch.ones(5), Stowage()
    for tensor, keeps_values in ((kept[3:], True), (kept, True), (lost, True), (lost, False)):
        stowage.put(tensor, keeps_values=keeps_values)
    assert kept.untyped_storage().nbytes() == lost.untyped_storage().nbytes() == 0
    stowage.restore()
    assert (kept.tolist(), lost.tolist()) == (list(range(21)), [0] * 5)


@pytest.mark.slow
def test_processed_logprobs_after_a_graph(old, replayed):
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 2, "max_num_seqs": 2}
    assert_processed_as_transformers_does(old, PROMPTS[1:], device=replayed, **sizes)
