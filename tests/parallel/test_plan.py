"""`ferrule plan` with parallel sizes, against arithmetic done by hand."""

import json
import re
from importlib.metadata import entry_points

import pytest

from ferrule.cli import main
from ferrule.cli.bench.shapes import SHAPES

SMALL = ["--max-model-len=64", "--max-num-batched-tokens=16", "--max-num-seqs=1"]


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*words, **fields):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-3.1-8b"] | fields))
        status = main(["plan", str(tmp_path), *SMALL, *words])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("device", sorted(entry_points(group="ferrule.backends").names - {"onnx"}))
def test_a_model_too_large_for_one_device_fits_on_four(plan, device):
    sizes = ["-tp=2", "-pp=2", "-dp=3", "--enforce-eager"]
    status, out = plan(f"--device={device}", "--device-memory=8GiB", *sizes)
    assert status == 0, out
    assert re.search(r"Weights +3\.7 GiB", out)  # 8.03e9 parameters of 2 bytes, over 4
    assert re.search(r"It takes 12 devices\. .* each of 3 replicas", out)


def test_the_rank_with_the_most_heads_is_the_one_shown(plan):
    """Of 9 query heads on 3 KV heads, four ranks hold 2, 1, 3 and 3."""
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 128}
    _, out = plan("--device=cpu", "--device-memory=8GiB", "-tp=4", num_hidden_layers=1, **heads)
    assert "the fullest, rank 2." in out


def test_what_cannot_be_planned_is_refused(plan):
    for flag, message in (
        ("-tp=33", "exceeds the 32 query heads"),
        ('--speculative-config={"model": "small", "num_speculative_tokens": 2}', "a draft model"),
    ):
        status, out = plan("--device=cpu", "--device-memory=8GiB", flag)
        assert status == 1
        assert message in out
