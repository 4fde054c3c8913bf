"""The suite's own footing."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from ferrule.conformance import CHECKS
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.reference_sampling import Draw, allowed_tokens, probabilities
from ferrule.conformance.tiny_models import MODELS
from ferrule.worker.protocol import SamplerSettings


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.model_type)
@torch.no_grad()
def test_the_reference_model_agrees_with_transformers(tmp_path, model):
    from transformers import AutoModelForCausalLM

    model.save(tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    token_ids = np.random.default_rng(0).integers(model.vocab_size, size=100).tolist()
    expected = theirs(torch.tensor([token_ids])).logits[0].double().log_softmax(-1)
    assert (ReferenceModel(model).logprobs(token_ids) - expected).abs().max() < 1e-5


def test_the_reference_rule_agrees_with_transformers():
    from transformers import (
        MinPLogitsWarper,
        RepetitionPenaltyLogitsProcessor,
        TemperatureLogitsWarper,
        TopKLogitsWarper,
        TopPLogitsWarper,
    )

    stages = (
        RepetitionPenaltyLogitsProcessor(1.3),
        TemperatureLogitsWarper(0.7),
        MinPLogitsWarper(0.1),
        TopKLogitsWarper(9),
        TopPLogitsWarper(0.8),
    )
    settings = SamplerSettings(
        repetition_penalty=1.3, temperature=0.7, min_p=0.1, top_k=9, top_p=0.8
    )
    draw = Draw(settings=settings, prompt_ids=range(20))
    for logits in np.random.default_rng(0).standard_normal((20, 50)):
        scores = torch.tensor(logits)[None]
        for stage in stages:
            scores = stage(torch.arange(20)[None], scores)
        np.testing.assert_allclose(probabilities(logits, draw), scores.softmax(1)[0], atol=1e-12)
        assert len(allowed_tokens(logits, draw)) == 1


def test_names_are_distinct_and_each_group_lies_together():
    assert len({check.name for check in CHECKS}) == len(CHECKS)
    groups = [check.group for check in CHECKS]
    assert groups == sorted(groups, key=groups.index)


def test_it_runs_without_pytest_or_transformers():
    program = (
        "import sys\n"
        "sys.modules.update(pytest=None, transformers=None, huggingface_hub=None)\n"
        "from ferrule.conformance import CHECKS, Target\n"
        "(check,) = [c for c in CHECKS if c.name == 'model/llama/float32/alone']\n"
        "with Target('static') as target:\n"
        "    check.run(target)\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
