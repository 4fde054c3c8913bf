"""Drafting's further programs on others' compilers."""

import pytest

from tests.speculation import drafters
from tests.speculation.guessing import draft_in_full
from tests.speculation.test_drafters import check_a_drafters_reply, check_a_heads_reply
from tests.speculation.test_hybrids import check_a_short_reply
from tests.support.tiny_models import save_tiny

SIZES = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 8, "max_model_len": 32}


@pytest.fixture(autouse=True)
def _long_drafts(monkeypatch):
    draft_in_full(monkeypatch)


def test_a_hybrid_takes_back_the_rest_of_a_draft(chip, tmp_path):
    check_a_short_reply(save_tiny(tmp_path, "qwen3_5"), device=chip.device, **SIZES)


def test_an_mtp_layer_in_a_hybrid(chip, tmp_path, monkeypatch):
    folder = drafters.save_with_mtp(tmp_path, "qwen3_5")
    reference = drafters.MTPReference(folder)
    check_a_drafters_reply(folder, {"method": "mtp"}, reference, monkeypatch, device=chip.device)


def test_an_eagle3_head(chip, tmp_path, monkeypatch):
    check_a_heads_reply(tmp_path, monkeypatch, chip.device)
