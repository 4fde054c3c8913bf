"""Teach a model to be brief by GRPO, with TRL's trainer and Ferrule for the rollouts.

pip install trl
python examples/grpo.py
"""

import argparse
import os
import tempfile
from statistics import mean

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from ferrule import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

MAX_TOKENS, GROUP_SIZE = 24, 8
COUNTRIES = ["France", "Italy", "Spain", "Japan", "Egypt", "Peru", "Kenya", "Norway"]
chats = [[{"role": "user", "content": f"What is the capital of {each}?"}] for each in COUNTRIES]
rewards = []


def brevity(completion_ids, **_):
    rewards.append([1 - len(token_ids) / MAX_TOKENS for token_ids in completion_ids])
    return rewards[-1]


def roll_out(prompts, trainer):
    """TRL has each prompt `GROUP_SIZE` times in a row. As `n` samples, they share its cache."""
    llm.update_weights(trainer.model.named_parameters())
    params = SamplingParams(n=GROUP_SIZE, max_tokens=MAX_TOKENS, logprobs=0)
    outputs = llm.chat(prompts[::GROUP_SIZE], params, use_tqdm=False)
    samples = [(output, sample) for output in outputs for sample in output.outputs]
    return {
        "prompt_ids": [output.prompt_token_ids for output, _ in samples],
        "completion_ids": [sample.token_ids for _, sample in samples],
        "logprobs": [
            [row[token].logprob for token, row in zip(each.token_ids, each.logprobs, strict=True)]
            for _, each in samples
        ],
    }


llm = LLM(
    args.model,
    dtype="float32",
    logprobs_mode="processed_logprobs",
    max_model_len=256,
    gpu_memory_utilization=0.2,  # the rest is the trainer's
)
with llm, tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=llm.llm_engine.device == "cpu",
        bf16=False,
        gradient_checkpointing=False,
        learning_rate=2e-5,
        max_steps=args.steps,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_dict({"prompt": chats})
    GRPOTrainer(args.model, brevity, config, dataset, rollout_func=roll_out).train()

print("Mean reward by step:", *(f"{mean(each):.2f}" for each in rewards))
