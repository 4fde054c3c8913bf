"""Beam search, against transformers' and against trying every continuation."""

import itertools

import pytest
import torch

from ferrule import LLM
from ferrule.sampling_params import BeamSearchParams
from tests.support.tiny_models import save_tiny

VOCAB_SIZE, EOS = 6, 2
PROMPTS = [[1, 3, 4], [5] * 20]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from transformers import AutoModelForCausalLM

    folder = save_tiny(
        tmp_path_factory.mktemp("beams"), "llama", vocab_size=VOCAB_SIZE, eos_token_id=EOS
    )
    sizes = {"max_model_len": 32, "max_num_seqs": 8, "max_logprobs": 60}
    with LLM(folder, device="cpu", dtype="float32", skip_tokenizer_init=True, **sizes) as llm:
        yield llm, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


@pytest.mark.parametrize("concurrency_limit", [None, 1])
def test_the_beams_are_those_of_transformers(models, concurrency_limit):
    llm, model = models
    params = BeamSearchParams(3, 7, ignore_eos=True)
    outputs = llm.beam_search(PROMPTS, params, concurrency_limit=concurrency_limit)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        theirs = model.generate(
            torch.tensor([prompt]),
            num_beams=3,
            num_return_sequences=3,
            max_new_tokens=7,
            eos_token_id=VOCAB_SIZE,
            pad_token_id=0,
            output_scores=True,
            return_dict_in_generate=True,
        )
        assert [beam.tokens for beam in output.sequences] == theirs.sequences.tolist()
        scores = [beam.cum_logprob / 7 for beam in output.sequences]
        assert scores == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_beams_wide_enough_find_the_best_of_all_continuations(models, length_penalty):
    llm, model = models
    prompt, scores = PROMPTS[0], {}
    endings = torch.tensor(list(itertools.product(range(VOCAB_SIZE), repeat=3)))
    whole = torch.cat((torch.tensor(prompt).expand(len(endings), -1), endings), 1)
    logprobs = model(whole).logits[:, 2:-1].log_softmax(2).gather(2, endings[..., None])[..., 0]
    for ending, row in zip(endings.tolist(), logprobs, strict=True):
        count = ending.index(EOS) + 1 if EOS in ending else 3
        scores[(*prompt, *ending[:count])] = row[:count].sum() / count**length_penalty

    (output,) = llm.beam_search([prompt], BeamSearchParams(25, 3, length_penalty=length_penalty))
    best = sorted(scores, key=scores.get, reverse=True)[:25]
    assert [tuple(beam.tokens) for beam in output.sequences] == best
    reasons = [beam.finish_reason for beam in output.sequences]
    assert reasons == ["stop" if tokens[-1] == EOS else "length" for tokens in best]


def test_beams_end_with_the_context(models):
    (output,) = models[0].beam_search([[5] * 29], BeamSearchParams(2, 100, ignore_eos=True))
    assert [(len(beam.tokens), beam.finish_reason) for beam in output.sequences] == [
        (32, "length")
    ] * 2


def test_the_text_has_the_prompt(smol):
    (output,) = smol.beam_search([{"prompt": "The capital of France is"}], BeamSearchParams(2, 2))
    assert output.sequences[0].text.startswith("The capital of France is Paris")


def test_what_cannot_be_searched_is_refused(models):
    llm, _ = models
    assert llm.beam_search([], BeamSearchParams(2, 2)) == []
    with pytest.raises(ValueError, match="beam_width must be at most half of max_logprobs"):
        llm.beam_search(PROMPTS, BeamSearchParams(31, 2))
    with pytest.raises(ValueError, match="prompt 1: "):
        llm.beam_search([[1], []], BeamSearchParams(2, 2))
    with pytest.raises(ValueError, match="constrained beams"):
        BeamSearchParams(2, 2, allowed_token_ids=[1])
    for width in (0, None):
        with pytest.raises(ValueError, match="beam_width must be"):
            BeamSearchParams(width, 2)
