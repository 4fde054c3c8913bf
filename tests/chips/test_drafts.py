"""Drafting's further programs on others' compilers."""

import pytest

from tests.speculation.guessing import make_drafts_free
from tests.speculation.test_hybrids import check_a_short_reply
from tests.support.tiny_models import save_tiny

SIZES = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 8, "max_model_len": 32}


@pytest.fixture(autouse=True)
def _free_drafts(monkeypatch):
    make_drafts_free(monkeypatch)


def test_a_hybrid_takes_back_the_rest_of_a_draft(chip, tmp_path):
    check_a_short_reply(save_tiny(tmp_path, "qwen3_5"), device=chip.device, **SIZES)
