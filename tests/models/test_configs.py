"""Every config option that changes the maths, on tiny random models against transformers."""

import json

import pytest
import torch
import transformers

from ferrule.models.config import ModelConfig
from ferrule.models.unloaded import UnloadedRotary
from ferrule.models.zoo import find_family
from ferrule.weights.source import ModelSource
from tests.support.logprobs import (
    greedy_completions,
    random_prompts,
    rows_of,
    small_worker,
    transformers_rows,
)
from tests.support.tiny_models import save_quick_llama, save_random_model

pytestmark = pytest.mark.devices("cpu")

ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = {
    "linear": ("linear", {"factor": 4.0}),
    "llama3": (
        "llama3",
        {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    ),
    "yarn": ("yarn", {"factor": 4.0, **ORIGINAL}),
    "yarn-betas": ("yarn", {"factor": 4.0, "beta_fast": 4, "beta_slow": 2, **ORIGINAL}),
    "yarn-untruncated": ("yarn", {"factor": 4.0, "beta_fast": 8, "truncate": False, **ORIGINAL}),
    "yarn-gain": ("yarn", {"factor": 4.0, "attention_factor": 0.8, **ORIGINAL}),
    "yarn-mscale": ("yarn", {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL}),
}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
OPTIONS = {
    "llama": {
        "defaults": {},
        "tied": {"tie_word_embeddings": True},
        "biases": {"attention_bias": True, "mlp_bias": True},
        "wide-heads": {"head_dim": 48},
        "one-kv-head": {"num_key_value_heads": 1},
        "null-fields": {"num_key_value_heads": None, "head_dim": None, "rope_scaling": None},
        "gelu-and-eps": {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01},
        "old-theta": {"rope_theta": 500.0},
        "new-theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        "original-length-at-the-top": {
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0},
            **ORIGINAL,
        },
    },
    "qwen2": {
        "tied": {"tie_word_embeddings": True},
        "window-switched-off": {**WINDOW, "use_sliding_window": False, "max_window_layers": 0},
        "window-everywhere": {**WINDOW, "max_window_layers": 0},
        "window-in-upper-layers": {**WINDOW, "max_window_layers": 1},
        "layer-types": {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
        "yarn": {"rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}},
    },
    "gpt_neox": {
        "defaults": {},
        "serial-residual": {"use_parallel_residual": False},
        "tied-without-attention-bias": {"tie_word_embeddings": True, "attention_bias": False},
        "old-rotary": {"rotary_pct": 0.5, "rotary_emb_base": 500, "layer_norm_eps": 0.01},
        "new-rotary": {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 1.0}},
        "partial-yarn": {"rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}},
        **{act: {"hidden_act": act} for act in ("gelu_new", "gelu_fast", "relu", "silu", "swish")},
    },
}


def spelt(spelling, kind, parameters):
    if spelling == "new":
        return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}
    key = "rope_type" if kind == "llama3" else "type"
    return {"rope_scaling": {key: kind, **parameters}, "rope_theta": 1000.0}


def assert_matches_transformers(folder, device):
    """The bound is a tenth of the usual one, or exact and tanh GELU would pass for each other."""
    with small_worker(folder, device, enforce_eager=True) as worker:
        completions = greedy_completions(worker, random_prompts(259, 150, 17), 6)
    expected = transformers_rows(folder, completions, torch.float64)
    assert (rows_of(completions) - expected).abs().max() < 1e-4
    return completions, expected


@pytest.mark.parametrize(
    ("model_type", "name"), [(family, name) for family in OPTIONS for name in OPTIONS[family]]
)
def test_option(device, tmp_path, model_type, name):
    folder = save_random_model(tmp_path, model_type, **OPTIONS[model_type][name])
    assert_matches_transformers(folder, device)


@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize("name", SCALINGS)
def test_rope_scaling_past_the_original_length(device, tmp_path, name, spelling):
    fields = spelt(spelling, *SCALINGS[name])
    length = 256 if name == "llama3" else 64  # the others lengthen the context by their factor
    folder = save_random_model(tmp_path, "llama", max_position_embeddings=length, **fields)
    completions, scaled = assert_matches_transformers(folder, device)

    save_random_model(folder, "llama", rope_theta=1000.0)
    assert (transformers_rows(folder, completions, torch.float64) - scaled).abs().max() > 0.1


@pytest.mark.parametrize("spelling", ["old", "new"])
def test_dynamic_scaling_is_exact_up_to_where_it_would_begin(device, tmp_path, spelling):
    folder = save_random_model(tmp_path, "llama", **spelt(spelling, "dynamic", {"factor": 4.0}))
    assert_matches_transformers(folder, device)
    with pytest.raises(ValueError, match="max_model_len=257 exceeds the model's context of 256"):
        small_worker(folder, device, max_model_len=257)


def test_a_scaling_in_hf_overrides_keeps_the_saved_theta(device, tmp_path):
    kind, parameters = SCALINGS["yarn"]
    folder = save_random_model(tmp_path / "plain", "llama", **spelt("new", "default", {}))
    overrides = {"rope_scaling": {"rope_type": kind, **parameters}}
    with small_worker(folder, device, enforce_eager=True, hf_overrides=overrides) as worker:
        completions = greedy_completions(worker, random_prompts(259, 100), 2)
    scaled = save_random_model(tmp_path / "scaled", "llama", **spelt("new", kind, parameters))
    expected = transformers_rows(scaled, completions, torch.float64)
    assert (rows_of(completions) - expected).abs().max() < 1e-4


def rotary_table(folder, model_type, fields, overrides):
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    config = {"model_type": model_type, "num_attention_heads": 2, **sizes, **fields}
    (folder / "config.json").write_text(json.dumps(config))
    nodes = find_family(ModelConfig.load(ModelSource(str(folder)), overrides)).outline.nodes
    return next(node for node in nodes if node.is_a(UnloadedRotary)).op.angles.cos_sin(9)


@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize(
    ("overrides", "theta", "factor"),
    [
        ({"rope_theta": 50.0}, 50.0, 2.0),
        ({"rope_scaling": None}, 1000.0, 1.0),
        ({"rope_scaling": {"type": "linear", "factor": 3.0}}, 1000.0, 3.0),
        ({"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, 1000.0, 3.0),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, 50.0, 1.0),
    ],
)
def test_a_rope_override_counts_however_either_is_spelt(
    tmp_path, spelling, overrides, theta, factor
):
    table = rotary_table(tmp_path, "llama", spelt(spelling, "linear", {"factor": 2.0}), overrides)
    angles = torch.outer(torch.arange(9) / factor, theta ** -(torch.arange(16) / 16))
    torch.testing.assert_close(table, torch.cat((angles.cos(), angles.sin()), dim=1))


@pytest.mark.parametrize(
    "saved",
    [
        {"rotary_emb_base": 1000, "rotary_pct": 0.25},
        {"rope_parameters": {"rope_theta": 1000, "partial_rotary_factor": 0.25}},
    ],
)
@pytest.mark.parametrize(
    "overrides",
    [{"rotary_emb_base": 50, "rotary_pct": 0.5}, {"rope_theta": 50, "partial_rotary_factor": 0.5}],
)
def test_gpt_neox_takes_a_rope_override_by_either_name(tmp_path, saved, overrides):
    angles = torch.outer(torch.arange(9.0), 50 ** -(torch.arange(8) / 8))
    table = rotary_table(tmp_path, "gpt_neox", saved, overrides)
    torch.testing.assert_close(table, torch.cat((angles.cos(), angles.sin()), dim=1))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_scaling": {"type": "mrope"}}, "rope_type='mrope'.*linear, llama3, yarn"),
        ({"rope_scaling": {"type": "linear"}}, "factor=None"),
        ({"rope_scaling": "yarn"}, "one flat object"),
        ({"rope_theta": 0}, "theta > 1"),
        ({"head_dim": 63}, "rotary size of 63"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"num_key_value_heads": 3}, "4 query heads, no multiple of 3"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers='2'"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
        ({"model_type": "qwen2", **WINDOW, "layer_types": ["full_attention"]}, "need 2 of"),
        ({"model_type": "qwen2", **WINDOW, "layer_types": 2}, "need 2 of"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(device, tmp_path, fields, message):
    path = save_quick_llama(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ValueError, match=message):
        small_worker(tmp_path, device)


@pytest.mark.parametrize(("given", "window"), [({}, 4096), ({"sliding_window": None}, None)])
def test_a_null_window_is_none_and_a_missing_one_is_the_default(given, window):
    fields = {"use_sliding_window": True, "max_window_layers": 0, **given}
    theirs = transformers.Qwen2Config(**fields)
    saved = {
        k: v for k, v in theirs.to_dict().items() if k not in ("sliding_window", "layer_types")
    }
    ours = find_family(ModelConfig("tiny", saved | fields))
    assert ours.outline.attention[0].spec.cache.window == theirs.sliding_window == window


def test_rope_settings_under_a_models_own_names_load_as_they_were_saved(tmp_path):
    rope = {"grounding": {"rope_theta": 5.0}}
    (tmp_path / "config.json").write_text(json.dumps({"rope_parameters": rope}))
    assert ModelConfig.load(ModelSource(str(tmp_path)), {}).get("rope_parameters") == rope
