"""EAGLE-3 heads that their makers' library saved, against the logits of its training pass."""

import pytest
import torch

from tests.speculation import drafters
from tests.speculation.drafters import VOCAB_SIZE, WIDTH, record_drafts, sampled
from tests.speculation.guessing import draft_in_full
from tests.speculation.test_drafters import answers, start, stats_of
from tests.support.tiny_models import TINY, randomize, save_tiny

speculators = pytest.importorskip("speculators")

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
