"""`logprobs_mode="processed_logprobs"`, against transformers' own processors in float32."""

import math

import pytest
import torch

from ferrule import SamplingParams
from tests.training.policies import PROMPTS, rows

SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.4},
    {"temperature": 0.9, "min_p": 0.05, "logit_bias": {9: 2.0}},
    {"temperature": 0, "repetition_penalty": 1.4},
]


def processors(params):
    import transformers as hf

    bias = [[[token_id], value] for token_id, value in (params.logit_bias or {}).items()]
    return hf.LogitsProcessorList(
        make(value)
        for make, value in [
            (hf.SequenceBiasLogitsProcessor, bias),
            (hf.RepetitionPenaltyLogitsProcessor, float(params.repetition_penalty)),
            (hf.TemperatureLogitsWarper, params.temperature),
            (hf.MinPLogitsWarper, params.min_p),
            (hf.TopKLogitsWarper, max(params.top_k, 0)),
            (hf.TopPLogitsWarper, params.top_p),
        ]
        if value
    )


@torch.no_grad()
def assert_processed_as_transformers_does(policy, prompts=PROMPTS, **options):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(policy.folder, dtype=torch.float32)
    asked = {"seed": 0, "max_tokens": 3, "logprobs": -1, "prompt_logprobs": 0, "ignore_eos": True}
    params = [SamplingParams(**each, **asked) for each in SETTINGS for _ in prompts]
    with policy.start(logprobs_mode="processed_logprobs", **options) as llm:
        outputs = llm.generate(prompts * len(SETTINGS), params, use_tqdm=False)
    for output, each in zip(outputs, params, strict=True):
        prompt, (sample,) = output.prompt_token_ids, output.outputs
        token_ids = torch.tensor([prompt + sample.token_ids])
        logits = model(token_ids).logits
        for end, row in enumerate(rows([output]), len(prompt)):
            scores = processors(each)(token_ids[:, :end], logits[:, end - 1].clone())
            expected = dict(enumerate(scores[0].log_softmax(0).tolist()))
            assert row == pytest.approx(expected, abs=1e-3)
            assert row[int(token_ids[0, end])] > -math.inf
        raw = logits[0].log_softmax(1)[len(prompt) - 2, prompt[-1]].item()
        assert output.prompt_logprobs[-1][prompt[-1]].logprob == pytest.approx(raw, abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"device": "static"}, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_processed_logprobs(old, options):
    assert_processed_as_transformers_does(old, **{"device": "cpu"} | options)
