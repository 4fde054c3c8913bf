"""Finding a model and reading its config."""

import json
import math

import pytest
import torch
from huggingface_hub import constants

from ferrule.models.config import ModelConfig
from ferrule.weights.source import ModelSource


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_saved_by_another_editor(folder, load, encoding):
    expected, path = load(folder), folder / "config.json"
    path.write_bytes(path.read_text().encode(encoding))
    torch.testing.assert_close(load(folder), expected)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", r"config\.json is not valid JSON"),
        (b'{"model_type": "llama",', r"config\.json is not valid JSON.*line 1"),
        (b'{"model_type": "\xff"}', r"config\.json is not valid JSON"),
        (b"[" * 100_000, r"config\.json is not valid JSON"),
        (b"[]", "must hold a JSON object, not list"),
        (b"{}", "model_type=None"),
        (b'{"model_type": "llama"}', "hidden_size=None, which must be a positive integer"),
    ],
    ids=["empty", "cut-off", "not-text", "bottomless", "list", "no-type", "no-sizes"],
)
def test_a_bad_config(folder, load, contents, message):
    (folder / "config.json").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_folder_with_no_config(tmp_path, load):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load(tmp_path)


def test_a_file_in_place_of_the_folder(folder, load):
    with pytest.raises(ValueError, match="is a file; pass the folder"):
        load(folder / "model.safetensors")


def test_an_unsupported_family_is_told_why(folder, load):
    edit_config(folder, model_type="mamba")
    with pytest.raises(ValueError, match=r"model_type='mamba'.* state-space or recurrent layers"):
        load(folder)


def test_an_unknown_scheme_is_refused_before_its_weights_are_read(folder, load):
    edit_config(folder, quantization_config={"quant_method": "hqq"})
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="quant_method='hqq'"):
        load(folder)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """An empty cache, and no way to the hub."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.mark.usefixtures("offline_hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/missing", "'owner/missing' is not a folder.*check the name"),
        ("./no/such/folder", "is not a folder, nor a hub name"),
        ("two words", "is not a folder, nor a hub name"),
    ],
)
def test_a_model_that_does_not_exist(load, name, message):
    with pytest.raises(FileNotFoundError, match=message):
        load(name)


def test_a_downloaded_model_loads_offline(folder, load, offline_hub, caplog):
    expected, commit = load(folder), "0" * 40
    repository = offline_hub / "models--owner--tiny"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    folder.rename(repository / "snapshots" / commit)
    torch.testing.assert_close(load("owner/tiny"), expected)
    assert not caplog.text
    assert ModelSource("owner/tiny").json("generation_config.json") is None
    assert "generation_config.json of 'owner/tiny' is not cached" in caplog.text


def test_a_misspelt_override_gets_a_suggestion(folder, caplog):
    ModelConfig.load(ModelSource(str(folder)), {"num_hiden_layers": 1, "rope_scaling": None})
    assert caplog.messages == [
        "hf_overrides has the new key 'num_hiden_layers'; did you mean 'num_hidden_layers'?"
    ]


def test_the_load_format_on_mistrals_model_cards_takes_transformers_files(folder, load):
    (folder / "consolidated.safetensors").write_bytes(b"never read")
    torch.testing.assert_close(load(folder, "mistral"), load(folder))


@pytest.mark.parametrize("has_config", [False, True])
def test_a_model_with_only_mistrals_own_files_is_told_so(folder, load, has_config):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")
    if not has_config:
        (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"but Mistral's own files .* transformers' format"):
        load(folder, "mistral")


def test_floats_that_json_lacks_are_read_as_transformers_saved_them(tmp_path):
    from transformers import LlamaConfig

    limits = {"low": -math.inf, "pair": [0.0, math.inf]}
    LlamaConfig(limits=limits, blank=math.nan).save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    config = ModelConfig.load(ModelSource(str(tmp_path)), {})
    assert config.get("limits") == limits
    assert math.isnan(config.get("blank"))
