import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ferrule.backend import NO_TOKEN, Sampler, Sampling, SamplingStages
from tests.cpu import parts

NUM_SEQS = 64
PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def make_sampling(rng, **choices):
    """Each row takes one of the values given for a setting."""
    ints = {"targets": -1, "num_logprobs": -1, "has_bias": 0, "has_penalties": 0, "top_k": 0}
    floats = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0} | PENALTIES
    columns = {
        name: torch.tensor(rng.choice(choices.get(name, [default]), NUM_SEQS), dtype=dtype)
        for defaults, dtype in ((ints, torch.int32), (floats, torch.float32))
        for name, default in defaults.items()
    }
    for name, neutral in PENALTIES.items():
        columns[name][columns["has_penalties"] == 0] = neutral
    key0, key1 = torch.from_numpy(rng.integers(-(2**31), 2**31, (2, NUM_SEQS), np.int32))
    rows = torch.from_numpy(rng.permutation(NUM_SEQS)).int()
    return Sampling(stages=~SamplingStages(0), rows=rows, key0=key0, key1=key1, **columns)


@pytest.mark.parametrize("vocab_size", [3, 333, 1040])
@pytest.mark.parametrize("has_ties", [False, True])
def test_draws_equal_the_portable_rule(backend, vocab_size, has_ties):
    rng, setup = np.random.default_rng(0), parts.make_setup(vocab_size=vocab_size)
    native, portable = backend.sampler(setup), Sampler(setup)
    for row in range(NUM_SEQS):
        token_ids = rng.permutation(vocab_size)[:40].astype(np.int32)
        values = rng.normal(size=len(token_ids)).astype(np.float32)
        history = rng.integers(0, vocab_size, (2, 30), np.int32)
        for sampler in (native, portable):
            sampler.set_bias(row, token_ids, values, -np.inf if row % 2 else 0.0)
            sampler.set_history(row, *history)

    for _ in range(3):
        logits = torch.randn(NUM_SEQS, vocab_size) * 3
        logits = logits.round() if has_ties else logits
        sampling = make_sampling(
            rng,
            targets=[-1] * 7 + [2],
            num_logprobs=[-1, 0, 2, vocab_size],
            has_bias=[0, 0, 1],
            has_penalties=[0, 1],
            top_k=[0, 0, 1, 2, vocab_size // 2, vocab_size - 1],
            temperature=[0, 1e-5, 0.7, 1, 5],
            top_p=[1, 1, 0.95, 0.41, 1e-30],
            min_p=[0, 0, 0.05, 1],
            repetition_penalty=[0.8, 1.3],
            frequency_penalty=[-0.5, 0.5],
            presence_penalty=[0, 1.5],
        )
        actual, expected = native.sample(logits, sampling), portable.sample(logits, sampling)
        assert torch.equal(actual.token_ids, expected.token_ids)
        assert torch.equal(native.last_token_ids, portable.last_token_ids)
        assert torch.equal(native.history, portable.history)
        asked = sampling.num_logprobs >= 0
        assert_close(actual.logprobs[asked], expected.logprobs[asked])
        assert torch.equal(actual.ranks[asked], expected.ranks[asked])
        for seq, k in enumerate(sampling.num_logprobs.clamp(min=0).tolist()):
            top_ids = actual.top_ids[seq, :k]
            assert_close(actual.top_logprobs[seq, :k], expected.top_logprobs[seq, :k])
            assert torch.equal(
                top_ids.long(), logits[seq].argsort(stable=True, descending=True)[:k]
            )


def test_rows_that_are_not_numbers_give_no_token(backend):
    logits = torch.randn(NUM_SEQS, parts.VOCAB_SIZE)
    logits[0, 0], logits[1, -1], logits[2, 50], logits[3] = np.nan, np.nan, np.inf, -np.inf
    logits[4, :-1] = -np.inf
    sampling = make_sampling(np.random.default_rng(0), top_k=[5], top_p=[0.5], num_logprobs=[3])
    token_ids = backend.sampler(parts.make_setup()).sample(logits, sampling).token_ids
    assert token_ids[:5].tolist() == [NO_TOKEN] * 4 + [parts.VOCAB_SIZE - 1]
    assert (token_ids[5:] >= 0).all()


@pytest.mark.parametrize(
    "setting", [{"targets": [101]}, {"num_logprobs": [102]}, {"top_p": [np.nan]}, {"min_p": [2]}]
)
def test_bad_settings_are_refused(make_backend, setting):
    sampler = make_backend().sampler(parts.make_setup())
    sampling = make_sampling(np.random.default_rng(0), **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        sampler.sample(torch.zeros(NUM_SEQS, parts.VOCAB_SIZE), sampling)
