"""TRL's trainer on Ferrule's rollouts, and a real model's logprobs: `nox -s trl`."""

import runpy
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch

from ferrule import LLM, SamplingParams
from tests.support.hub import SMOL, model_folder

pytestmark = pytest.mark.slow


def test_the_examples_reward_rises(monkeypatch, record_property):
    pytest.importorskip("trl")
    monkeypatch.setattr(sys, "argv", ["grpo.py", f"--model={model_folder(SMOL)}"])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo.py"))
    rewards = [round(mean(each), 2) for each in names["rewards"]]
    record_property("measured", f"GRPO's mean reward by step: {rewards}")
    assert names["llm"].weight_version == len(rewards)
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.1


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
