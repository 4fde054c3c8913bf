"""Updates of what the Triton kernels read: on a GPU under its graphs, and in the interpreter."""

import pytest
import torch

from ferrule import SamplingParams
from tests.support.tiny_models import save_tiny
from tests.training.policies import PROMPTS, Policy, answers
from tests.training.test_logprobs import assert_processed_as_transformers_does

pytest.importorskip("triton")

ON_A_GPU = {"device": "cuda", "dtype": "bfloat16", "gpu_memory_utilization": 0.04}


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
def test_processed_logprobs_after_a_graph(old, replayed):
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 2, "max_num_seqs": 2}
    assert_processed_as_transformers_does(old, PROMPTS[1:], device=replayed, **sizes)
