"""TRL's trainer on Ferrule's rollouts, and a real model's logprobs: `nox -s trl`."""

import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import pytest
import torch

from ferrule import LLM, SamplingParams
from tests.support.hub import SMOL, model_folder
from tests.support.server import serve
from tests.training.trainer import LOOPBACK, buffers, gloo_group, open_store

pytestmark = pytest.mark.slow


def test_the_examples_reward_rises(monkeypatch, record_property):
    pytest.importorskip("trl")
    monkeypatch.setattr(sys, "argv", ["grpo.py", f"--model={model_folder(SMOL)}"])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo.py"))
    rewards = [round(mean(each), 2) for each in names["rewards"]]
    record_property("measured", f"GRPO's mean reward by step: {rewards}")
    assert names["llm"].weight_version == len(rewards)
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.1


def test_trls_client(monkeypatch):
    """Only what it imports from vLLM is replaced: a sender over gloo stands in for NCCL's."""
    module = pytest.importorskip("trl.generation.vllm_client")
    from transformers import AutoModelForCausalLM

    def send(iterator, group, src, post_iter_func):
        for buffer in buffers(dict(iterator), "split", 2**30):
            group.broadcast(buffer, src).wait()

    store = open_store(2)
    for name, value in {
        "is_vllm_available": lambda: True,
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "_HAS_GENERATE_LOGPROBS": True,
        "get_ip": lambda: LOOPBACK,
        "open_trainer_endpoint": lambda info: gloo_group(store, 0, info["world_size"]),
        "packed_nccl_broadcast_producer": send,
        "atexit": SimpleNamespace(register=nullcontext),
    }.items():
        monkeypatch.setattr(module, name, value, raising=False)
    folder, prompt = model_folder(SMOL), [6403, 1980, 253, 655]
    flags = ["--enable-training-routes", "--api-key=key", "--weight-transfer-config.backend=gloo"]
    flags += ["--logprobs-mode=processed_logprobs", "--dtype=float32", "--max-model-len=128"]
    with serve(folder, *flags) as server, torch.no_grad():
        url = f"http://trl:key@{LOOPBACK}:{server.port}"
        client = module.VLLMClient(url, group_port=store.port)
        client.init_communicator("cuda")  # it refuses any other name, and uses no device
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for parameter in model.parameters():
            parameter.mul_(0.97)
        client.update_model_params(model)
        client.reset_prefix_cache()
        client.reset_encoder_cache()

        options = {"n": 2, "temperature": 0.7, "max_tokens": 6}
        for rollouts in (
            client.generate([prompt], **options),
            client.generate([prompt], features=[None], **options),
            client.chat([[{"role": "user", "content": "Hello"}]], **options),
        ):
            (ids,) = rollouts["prompt_ids"]
            for new, ours in zip(rollouts["completion_ids"], rollouts["logprobs"], strict=True):
                logits = model(torch.tensor([ids + new])).logits[0, len(ids) - 1 : -1]
                theirs = (logits / 0.7).log_softmax(1)[range(len(new)), new]
                assert [x for (x,) in ours] == pytest.approx(theirs.tolist(), abs=1e-3)
        (scores,) = client.get_sequence_logprobs([prompt], [3], top_logprobs=2)["actual_logprobs"]
        theirs = model(torch.tensor([prompt])).logits[0, 2].log_softmax(0)[prompt[3]]
        assert scores == [[pytest.approx(theirs.item(), abs=1e-3)]]
        client.session.close()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@torch.no_grad()
def test_logprobs_against_a_float32_trainer(dtype, record_property):
    from transformers import AutoModelForCausalLM

    folder, temperature = model_folder(SMOL), 0.8
    params = SamplingParams(n=4, seed=0, temperature=temperature, max_tokens=48, logprobs=0)
    options = {"dtype": dtype, "max_model_len": 128, "logprobs_mode": "processed_logprobs"}
    with LLM(folder, device="cpu", **options) as llm:
        (output,) = llm.generate("Once upon a time", params, use_tqdm=False)
    model, prompt = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        output.prompt_token_ids,
    )
    gaps = []
    for sample in output.outputs:
        logits = model(torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1]
        rows = zip(
            sample.token_ids, sample.logprobs, (logits / temperature).log_softmax(1), strict=True
        )
        gaps += [abs(ours[token].logprob - theirs[token].item()) for token, ours, theirs in rows]
    record_property(
        "measured",
        f"{dtype}: {len(gaps)} logprobs differ by {mean(gaps):.1e}, at most {max(gaps):.1e}",
    )
    assert max(gaps) < {"float32": 1e-3, "bfloat16": 0.2}[dtype]
