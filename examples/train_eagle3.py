"""Train an EAGLE-3 head for a small Llama with `speculators`, on chats that the model makes up.

pip install datasets loguru pydantic-settings rich typer
pip install --no-deps speculators hs-connectors
python examples/train_eagle3.py my-head
ferrule serve HuggingFaceTB/SmolLM2-135M-Instruct \
  --speculative-config '{"method": "eagle3", "model": "my-head"}'
"""

import argparse
import copy
import json
import os
import random
from collections import Counter
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.train.optimizers import split_named_params_for_muon
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModel, PreTrainedModel, get_linear_schedule_with_warmup, set_seed

from ferrule import LLM, SamplingParams

OPENINGS = (
    "What", "What is", "How", "How do", "Why", "Can you", "Could you", "Write", "Write a short",
    "Explain", "Describe", "Give me", "Create", "I need", "I'm", "Who", "Is", "Provide", "Tell me",
    "In",
)  # fmt: skip
DRAFT_LENGTH, CHATS_A_STEP, LR = 3, 8, 3e-3


def make_chats(model: str, count: int) -> list[list[int]]:
    """The model finishes the user's first sentence, and then answers it."""
    openings = [OPENINGS[index % len(OPENINGS)] for index in range(count)]
    sentence = {"max_tokens": 40, "stop": ["?", ".", "\n"], "include_stop_str_in_output": True}
    with LLM(model, max_model_len=512, max_num_seqs=128) as llm:
        asked = llm.chat(
            [[{"role": "user", "content": opening}] for opening in openings],
            [SamplingParams(min_p=0.01, seed=seed, **sentence) for seed in range(count)],
            continue_final_message=True,
            add_generation_prompt=False,
        )
        prompts = sorted({a + b.outputs[0].text for a, b in zip(openings, asked, strict=True)})
        answered = llm.chat(
            [[{"role": "user", "content": prompt}] for prompt in prompts],
            [SamplingParams(temperature=0.6, max_tokens=200, seed=i) for i in range(len(prompts))],
        )
    return [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in answered]


def make_head(target: PreTrainedModel, chats: list[list[int]], vocab_size: int) -> Eagle3DraftModel:
    """One layer like the target's, which guesses among the commonest tokens."""
    counts = Counter(token for chat in chats for token in chat)
    d2t, t2d = build_vocab_mappings_from_distribution(counts, vocab_size, target.config.vocab_size)
    layer, depth = copy.deepcopy(target.config), target.config.num_hidden_layers
    layer.num_hidden_layers, layer.tie_word_embeddings = 1, False
    head = Eagle3DraftModel.from_training_args(
        layer,
        t2d,
        d2t,
        verifier_name_or_path=target.name_or_path,
        target_layer_ids=[depth // 2, depth * 4 // 5, depth],
        draft_vocab_size=vocab_size,
        draft_attn_impl="sdpa",
        ttt_steps=DRAFT_LENGTH,
        norm_before_residual=True,
        fc_norm=True,
        norm_output=True,
    )
    head.norm.load_state_dict(head.verifier_norm.state_dict())  # as `lm_head` is the target's too
    return head


@torch.no_grad()
def make_sample(target: PreTrainedModel, depths: list[int], chat: list[int]) -> dict[str, Tensor]:
    """From a token and the states that led to it, the head learns what the target says next."""
    token_ids = torch.tensor([chat])
    states = target(token_ids, output_hidden_states=True, use_cache=False).hidden_states
    return {
        "hidden_states": torch.cat([states[depth] for depth in depths], -1)[:, :-1],
        "input_ids": token_ids[:, 1:],
        "document_ids": torch.zeros_like(token_ids[:, 1:]),
        "verifier_last_hidden_states": states[-1][:, 1:],
    }


def train(
    head: Eagle3DraftModel, samples: list[dict[str, Tensor]], epochs: int, folder: Path
) -> None:
    """Muon learns more than AdamW from so little text. Each epoch ends with a checkpoint."""
    matrices, vectors = split_named_params_for_muon(head)
    optimizers = [
        torch.optim.Muon(matrices, lr=LR, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors, lr=LR, weight_decay=0),
    ]
    starts = range(0, len(samples), CHATS_A_STEP)
    num_steps = epochs * len(starts)
    schedules = [
        get_linear_schedule_with_warmup(each, num_steps // 50, num_steps) for each in optimizers
    ]
    loss_config = resolve_loss_config("kl_div", "eager")
    for epoch in range(epochs):
        random.shuffle(samples)
        sums: Counter[str] = Counter()
        for start in tqdm(starts, f"Epoch {epoch + 1}"):
            for sample in samples[start : start + CHATS_A_STEP]:
                with torch.autocast("cpu", torch.bfloat16):
                    _, loss, metrics = head(
                        **sample, ttt_steps=DRAFT_LENGTH, loss_config=loss_config
                    )
                loss.backward()
                sums.update({name: value.item() for name, value in metrics.items()})
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            head.zero_grad()
        right = sums["full_acc_0_sum"] / sums["full_acc_0_total"]
        print(f"Loss {sums['loss_sum'] / len(samples):.3f}, first guess right {right:.1%}")
        save(head, folder)


def save(head: Eagle3DraftModel, folder: Path) -> None:
    """In bfloat16, and without the embedding, which is the target's."""
    weights = {
        name: x.bfloat16() if x.is_floating_point() else x for name, x in head.state_dict().items()
    }
    del weights["embed_tokens.weight"]
    head.save_pretrained(folder, state_dict=weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="gets the head, and the chats for a later run")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=3000, help="each takes 1 MB of memory")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--draft-vocab-size", type=int, default=8192)
    args = parser.parse_args()
    set_seed(0)

    if not (file := args.folder / f"chats-{args.chats}.json").exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(make_chats(args.model, args.chats)))
    chats = json.loads(file.read_text())
    target = AutoModel.from_pretrained(args.model, dtype=torch.bfloat16)
    target.norm = torch.nn.Identity()  # a head takes the last state before the norm, as the others
    head = make_head(target, chats, args.draft_vocab_size)
    samples = [make_sample(target, head.target_layer_ids, chat) for chat in tqdm(chats, "States")]
    head.compile(dynamic=True)
    train(head, samples, args.epochs, args.folder)


if __name__ == "__main__":
    main()
