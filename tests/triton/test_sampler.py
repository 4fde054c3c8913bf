"""The fused sampler samples what the portable one samples, over several chunks of vocabulary."""

import itertools

import numpy as np
import pytest
import torch

from ferrule.backend import Sampler
from ferrule.conformance.sampler_rig import SamplerRig
from ferrule.worker.protocol import SamplerSettings
from ferrule_cuda._gpu.kernels import sampling

SETTINGS = [
    SamplerSettings(temperature=0),
    SamplerSettings(temperature=0.7),
    SamplerSettings(top_k=3),
    SamplerSettings(top_p=0.3),
    SamplerSettings(min_p=0.2),
    SamplerSettings(top_k=40, top_p=0.6),
    SamplerSettings(top_k=300, top_p=0.9, min_p=0.01, temperature=1.5),
    SamplerSettings(top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.2),
]


@pytest.mark.parametrize("spread", [0.5, 4.0])
def test_samples_and_logprobs_follow_the_rule(target, backend, spread):
    is_gpu = target.device == "cuda"
    rig = SamplerRig(backend, 128_256 if is_gpu else 8_300)
    settings = list(itertools.islice(itertools.cycle(SETTINGS), 32 if is_gpu else 8))
    logits = rig.logits(len(settings), spread)
    draws = [
        rig.draw(each, num_logprobs=index % 4 - 1, output_ids=np.argsort(-row)[:2].tolist())
        for index, (each, row) in enumerate(zip(settings, logits, strict=True))
    ]
    rig.admit(draws)
    fused = rig.sample(logits, draws)
    backend.sampler = Sampler
    portable = SamplerRig(backend, rig.setup.vocab_size)
    portable.admit(draws)
    assert fused == portable.sample(logits, draws, verify=False)


def test_top_k_with_ties_among_the_tops_of_chunks(backend, monkeypatch):
    monkeypatch.setattr(sampling, "CHUNK", 32)
    rig = SamplerRig(backend, 200)
    logits = rig.exact(np.round(rig.logits(24, spread=1.0) * 2) / 2)
    logits[::5, 40:] = -np.inf
    cuts = itertools.product((1, 2, 5, 7, 8, 9), ((1, 0), (0.5, 0), (0.9, 0), (0.7, 0.6)))
    settings = [SamplerSettings(top_k=k, top_p=p, min_p=least) for k, (p, least) in cuts]
    rig.check(logits, list(map(rig.draw, settings)))


@pytest.mark.parametrize("temperature", [1e-44, 1e-20, 3e38])
def test_extreme_temperatures_sample_a_token_that_is_allowed(backend, temperature):
    rig = SamplerRig(backend, 300)
    logits = rig.logits(2)
    logits[:, 5:], logits[:, 3] = -torch.inf, 30
    draws = [rig.draw(SamplerSettings(temperature=temperature, top_p=p)) for p in (1, 0.9)]
    token_ids = rig.sample(logits, draws, verify=False)
    assert set(token_ids) <= ({3} if temperature < 1 else set(range(5)))
