"""EAGLE-3 heads that their makers' library saved, against the logits of its training pass."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.speculation import CHAT_PROMPTS
from ferrule import LLM, SamplingParams
from tests.speculation import drafters
from tests.speculation.drafters import VOCAB_SIZE, WIDTH, record_drafts, sampled
from tests.speculation.guessing import draft_in_full
from tests.speculation.test_drafters import answers, start, stats_of
from tests.support.hub import SMOL, model_folder
from tests.support.tiny_models import TINY, randomize, save_tiny

speculators = pytest.importorskip("speculators")

EXAMPLE = str(Path(__file__).parents[2] / "examples/train_eagle3.py")
HEADS = {
    "usual": ("llama", {}, {"norm_before_residual": True}),
    "qwen3": ("qwen3", {"head_dim": 64}, {"embed_requires_grad": True, "norm_before_fc": True}),
    "deep": (
        "llama",
        {"num_hidden_layers": 2},
        {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [1, 5]},
    ),
    "whole vocabulary": ("llama", {"head_dim": 32}, {"draft_vocab_size": VOCAB_SIZE}),
}


def make_head(target, model_type, layer_fields, fields):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig
    from transformers import AutoConfig

    layer_fields = TINY | {"num_hidden_layers": 1, "num_key_value_heads": 2} | layer_fields
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(
            model_type, attn_implementation="eager", **layer_fields
        ),
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig(name_or_path=None, architectures=[]),
        ),
        **{"draft_vocab_size": 220} | fields,
    )
    head = Eagle3DraftModel(config).eval()
    randomize(head)
    if not config.embed_requires_grad:
        head.embed_tokens.weight.data.copy_(target.get_input_embeddings().weight)
    token_ids = torch.arange(VOCAB_SIZE)
    if head.use_draft_vocab:
        token_ids = token_ids[token_ids % 6 != 1][:200]
        token_ids = torch.cat((token_ids, torch.arange(1, 120, 6))).sort().values
        t2d = torch.isin(torch.arange(VOCAB_SIZE), token_ids)
        head.load_vocab_mappings(t2d, token_ids - torch.arange(len(token_ids)))
    return head, token_ids


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_guesses_are_those_of_the_library(tmp_path, monkeypatch, name):
    folder = save_tiny(tmp_path / "model", "llama", num_hidden_layers=7)
    target = drafters.load_target(folder)
    head, known_ids = make_head(target, *HEADS[name])
    head.save_pretrained(tmp_path / "head")
    draft_in_full(monkeypatch)
    drafts = record_drafts(monkeypatch)
    with start(folder, {"method": "eagle3", "model": tmp_path / "head"}) as llm:
        answers(llm)
        stats_of(llm)

    depths, steps = head.config.eagle_aux_hidden_state_layer_ids or (2, 3, 4), []
    head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0]))
    for draft in drafts:
        token_ids = torch.tensor([draft.context + draft.guesses])
        states = target(token_ids[:, :-1], output_hidden_states=True).hidden_states
        hidden = torch.cat([states[depth] for depth in depths], -1)
        assert hidden.shape[-1] == len(depths) * WIDTH
        steps.clear()
        head(hidden, token_ids[:, 1:], 0 * token_ids[:, 1:], ttt_steps=len(draft.guesses))
        for index, (guess, found) in enumerate(zip(draft.guesses, draft.logits, strict=True)):
            logits = torch.full((VOCAB_SIZE,), -torch.inf)
            logits[known_ids] = steps[index][len(draft.context) - 2]
            torch.testing.assert_close(found, logits, atol=3e-4, rtol=0)
            assert guess == sampled(draft, index, logits)


def test_the_example_teaches_a_head_a_few_chats_by_heart(tmp_path, monkeypatch):
    """It would guess wrong if it had been trained on other states or places than it is given."""
    model = model_folder(SMOL)
    flags = f"--model={model}", "--chats=2", "--epochs=40", "--draft-vocab-size=512"
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path), *flags])
    with torch.compiler.set_stance("force_eager"):
        runpy.run_path(EXAMPLE, run_name="__main__")

    draft_in_full(monkeypatch)
    chat, _ = json.loads((tmp_path / "chats-2.json").read_text())
    config = {"method": "eagle3", "model": tmp_path}
    with LLM(model, speculative_config=config, max_model_len=512, max_num_seqs=1) as llm:
        asked, turn, _ = llm.get_tokenizer().decode(chat).partition("assistant\n")
        params = SamplingParams(temperature=0.6, seed=0, max_tokens=200)
        (output,) = llm.generate(asked + turn, params, use_tqdm=False)
        stats = llm.llm_engine._core.stats()
    assert [*output.prompt_token_ids, *output.outputs[0].token_ids] == chat
    assert stats.num_accepted_tokens > 0.6 * stats.num_draft_tokens > 30


def test_the_benchmarks_prompts_begin_as_none_of_the_examples_do():
    first_words = {opening.split()[0] for opening in runpy.run_path(EXAMPLE)["OPENINGS"]}
    assert not first_words & {prompt.split()[0] for prompt in CHAT_PROMPTS}
