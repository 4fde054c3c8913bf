"""The check at start-up that an FP8 cache suits a model, with the format done in PyTorch."""

import pytest
import torch

from ferrule.backend import Attention, Backend
from ferrule.backend.formats import fp8
from tests.support.logprobs import small_worker


class RoundedAttention(Attention):
    def attend(self, qkv, layer, batch):
        heads = qkv.unflatten(1, (-1, layer.spec.cache.head_dim))[:, layer.spec.num_heads :]
        values, scales = fp8.quantize_rows(heads)
        heads.copy_(values.float() * scales[..., None])
        return super().attend(qkv, layer, batch)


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


def test_a_model_that_it_suits_starts():
    with start("openai-community/gpt2") as worker:
        assert worker.info.num_blocks
