"""The check at start-up that an FP8 cache suits a model, with the format done in PyTorch."""

import pytest
import torch

from ferrule.backend import Attention, Backend
from ferrule.backend.formats import fp8
from tests.support.logprobs import small_worker


class RoundedAttention(Attention):
    def attend(self, query, key, value, cache, spec, batch):
        def rounded(x):
            values, scales = fp8.quantize_rows(x.unflatten(1, (-1, spec.cache.head_dim)))
            return (values.float() * scales[..., None]).flatten(1)

        return super().attend(query, rounded(key), rounded(value), cache, spec, batch)


class Rounding(Backend):
    device = torch.device("cpu")
    features = frozenset({"fp8_cache"})

    def attention(self, setup):
        return (RoundedAttention if setup.options.fp8_cache else Attention)(setup)


@pytest.fixture(autouse=True)
def _rounding_backend(monkeypatch):
    monkeypatch.setattr("ferrule.worker.worker.create_backend", lambda n, o: (n, Rounding(o)))


def start(model):
    return small_worker(model, "rounding", fp8_cache=True, max_model_len=48)


def test_a_model_that_the_format_ruins_is_refused():
    with pytest.raises(ValueError, match=r"perplexity of .* by \d{3}%.*kv_cache_dtype='auto'"):
        start("EleutherAI/pythia-14m")


def test_a_model_that_it_suits_starts(monkeypatch):
    monkeypatch.setattr("ferrule.worker.cache_check._NUM_TOKENS", 144)  # PyTorch's matmuls are slow
    with start("openai-community/gpt2") as worker:
        assert worker.info.num_blocks
