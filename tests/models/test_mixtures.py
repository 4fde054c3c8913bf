"""What is particular to gpt-oss, GLM-4.5 and Llama 4. `test_families.py` has all else of them."""

import json

import pytest

from ferrule.cli import main
from tests.models.test_families import assert_right, rewrite_tensors, run
from tests.models.test_zoo import tiny_fields
from tests.support.logprobs import rows_of, small_worker
from tests.support.tiny_models import SCOUTS_ROPE, reference_rows, save_tiny

pytestmark = pytest.mark.devices("cpu")

NAMES = ["gpt_oss", "glm4_moe", "llama4"]
VARIANTS = {
    "gpt_oss": {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": False},
    "glm4_moe": {"first_k_dense_replace": 0, "norm_topk_prob": False, "use_qk_norm": False},
    "llama4": {
        "moe_layers": [0, 2],
        "no_rope_layers": [0, 1, 1],
        "num_experts_per_tok": 1,
        "use_qk_norm": False,
        "attention_bias": True,
        "rope_scaling": SCOUTS_ROPE,
    },
}


def with_glms_drafter(tensors):
    layer = {k: x for k, x in tensors.items() if k.startswith("model.layers.1.")}
    return tensors | {k.replace("layers.1.", "layers.2."): x for k, x in layer.items()}


@pytest.mark.parametrize("name", NAMES)
def test_variant(device, tmp_path, name):
    folder = save_tiny(tmp_path, name, **VARIANTS[name])
    assert_right(folder, run(folder, device))


@pytest.mark.parametrize("name", NAMES)
def test_no_op_is_left_to_its_reference(device, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(tiny_fields(name)))
    with small_worker(tmp_path, device, load_format="dummy", enforce_eager=True) as worker:
        assert all(node.kernel for node in worker._runner.model.graph.nodes)


@pytest.mark.parametrize("fields", [{"swiglu_limit": 100.0}, {"swiglu_alpha": 1.0}], ids=str)
def test_gpt_oss_follows_the_fields_of_its_activation(tmp_path, fields):
    """The tiny model's values are large enough for its usual limit to show."""
    folder = save_tiny(tmp_path, "gpt_oss", **fields)
    assert_right(folder, completions := run(folder, "cpu"))
    (folder / "config.json").write_text(json.dumps(tiny_fields("gpt_oss")))
    assert (rows_of(completions) - reference_rows(folder, completions)).abs().max() > 0.1


def test_glm_leaves_its_drafter_unread(tmp_path):
    plain, published = (save_tiny(tmp_path / name, "glm4_moe") for name in "ab")
    rewrite_tensors(published, with_glms_drafter)
    assert_right(plain, run(published, "cpu"))


def test_llama4_as_it_is_published_runs_without_its_tower(tmp_path):
    text, whole = (save_tiny(tmp_path / name, "llama4") for name in "ab")
    fields = tiny_fields("llama4") | {"attn_temperature_tuning": 4, "no_rope_layers": []}
    (whole / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": fields}))

    def wrapped(tensors):
        others = "vision_model.class_embedding", "multi_modal_projector.linear_1.weight"
        tower = dict.fromkeys(others, tensors["model.norm.weight"])
        return tower | {f"language_model.{name}": x for name, x in tensors.items()}

    rewrite_tensors(whole, wrapped)
    assert_right(text, run(whole, "cpu"))


@pytest.mark.parametrize("name", NAMES)
def test_a_config_alone_can_be_planned(tmp_path, capsys, name):
    (tmp_path / "config.json").write_text(json.dumps(tiny_fields(name)))
    assert main(["plan", str(tmp_path), "--device=cpu", "--device-memory=8GiB"]) == 0
    assert "Weights" in capsys.readouterr().out


def test_a_plan_computes_no_angles(tmp_path, monkeypatch):
    monkeypatch.delattr("ferrule.models.rotary._table")
    (tmp_path / "config.json").write_text(json.dumps(tiny_fields("llama4")))
    assert main(["plan", str(tmp_path), "--device=cpu", "--device-memory=8GiB"]) == 0
