"""Models on a mock of the hub, which fails, and whose branches move."""

import json
import shutil
import threading
from functools import partial

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.api.engine_args import model_source
from ferrule.frontend import startup
from ferrule.frontend.model_defaults import ModelDefaults
from ferrule.weights.source import ModelSource
from tests.speculation.drafters import save_eagle3
from tests.support.hub import mock_hub
from tests.support.text import sentencepiece_tokenizer
from tests.support.tiny_models import save_quick_llama, save_tiny

NAME = "owner/tiny"
SMALL = {"device": "cpu", "num_gpu_blocks_override": 16, "use_tqdm_on_load": False}


@pytest.fixture
def hub(folder, tmp_path):
    sentencepiece_tokenizer().wrapped.save_pretrained(folder)
    mark(folder, 1)
    with mock_hub(tmp_path / "cache") as hub:
        hub.commit = hub.push(NAME, folder)
        yield hub


def mark(folder, version):
    """Makes the stop ids, the template and the weights tell which version they are of."""
    from safetensors.torch import load_file, save_file

    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [version, 106]}))
    (folder / "chat_template.jinja").write_text(f"version {version}")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], version)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


def versions(**options):
    """Reads the three as an engine's start does."""
    from safetensors.torch import load_file

    args = startup.pin_revisions(EngineArgs(NAME, **options))
    stop_id, _ = ModelDefaults.load(args).eos_token_ids
    template = startup.load_tokenizer(args).wrapped.chat_template
    (weights,) = model_source(args).weight_files("auto")
    return stop_id, int(template[-1]), int(load_file(weights)["model.norm.weight"][0])


def answer(model, **options):
    with LLM(model, **SMALL, **options) as llm:
        params = SamplingParams(temperature=0, logprobs=0, max_tokens=3)
        (output,) = llm.generate({"prompt_token_ids": [5, 6]}, params, use_tqdm=False)
        return output.outputs[0].cumulative_logprob, llm.get_tokenizer().chat_template


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", ".safetensors"])
def test_a_file_that_fails_is_not_taken_as_absent(hub, name, status):
    hub.fail(status, name)
    with pytest.raises(FileNotFoundError, match=f"{name} is not cached .* status {status};"):
        versions()
    hub.fail(None)
    assert versions() == (1, 1, 1)


def test_a_file_that_fails_holds_up_no_other(hub, folder, monkeypatch):
    import huggingface_hub

    one_by_one = partial(huggingface_hub.snapshot_download, max_workers=1)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", one_by_one)
    for name in ("a.txt", "b.txt", "c.txt"):
        (folder / name).write_text(name)
    hub.push(NAME, folder)
    hub.fail(403, ".txt")
    assert versions() == (1, 1, 1)


def test_a_download_shows_in_a_log(hub, caplog, monkeypatch):
    monkeypatch.setattr("ferrule._progress._FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr("huggingface_hub.utils.are_progress_bars_disabled", lambda: False)
    caplog.set_level("INFO", "ferrule")
    (weights,) = ModelSource(NAME).weight_files("auto")
    first, *others = caplog.messages
    assert first.startswith(f"Downloading model.safetensors of {NAME!r} into ")
    size = f"{weights.stat().st_size / 1e6:.2f}M"
    assert sum(f"bytes: {size} of {size} after" in line for line in others) == 1


def test_a_vocabulary_of_another_name_that_fails_is_named(hub, folder):
    (folder / "tokenizer.json").rename(folder / "tekken.json")
    hub.push(NAME, folder)
    hub.fail(503, "tekken.json")
    with pytest.raises(FileNotFoundError, match=r"tekken\.json is not cached .* status 503;"):
        versions()


def test_a_file_that_the_commit_lacks_is_absent_in_an_outage_too(hub, folder):
    (folder / "generation_config.json").unlink()
    hub.push(NAME, folder)
    for status in (None, 503):
        hub.fail(status)
        source = ModelSource(NAME)
        assert source.json("config.json")
        assert source.json("generation_config.json") is None


def test_a_branch_that_moves_during_a_start_gives_one_commit(hub, folder):
    expected = answer(folder)
    mark(folder, 2)

    def move(call):
        if "/resolve/" in call.path:
            hub.before_call = lambda _: None
            hub.push(NAME, folder)

    hub.before_call = move
    assert answer(NAME) == expected
    hub.fail(503)
    assert answer(NAME) == expected
    hub.fail(None)
    assert answer(NAME) == answer(folder) != expected


@pytest.mark.parametrize("update", ["fails", "needs no weights", "succeeds"])
def test_the_cache_moves_to_a_new_commit_only_with_its_weights(hub, folder, update):
    versions()
    mark(folder, 2)
    hub.push(NAME, folder)
    if update == "fails":
        hub.fail(503, ".safetensors")
        with pytest.raises(FileNotFoundError, match=f"status 503.*revision {hub.commit}"):
            versions()
    else:
        load_format = "auto" if update == "succeeds" else "dummy"
        startup.pin_revisions(EngineArgs(NAME, load_format=load_format))
    hub.fail(503)
    assert versions() == ((2, 2, 2) if update == "succeeds" else (1, 1, 1))


@pytest.mark.parametrize("status", [None, 401, 429, 503])
def test_a_cached_model_starts_with_one_call(hub, caplog, status):
    versions()
    hub.calls.clear()
    hub.fail(status)
    assert versions() == (1, 1, 1)
    assert len(hub.calls) == 1
    assert (f"status {status}" in caplog.text) == bool(status)
    assert versions(revision=hub.commit) == (1, 1, 1)
    assert len(hub.calls) == 1


def test_a_cached_model_starts_though_the_hub_never_answers(hub, monkeypatch):
    versions()
    monkeypatch.setattr("ferrule.weights.hub._PATIENCE_SECONDS", 0.05)
    done = threading.Event()
    hub.before_call = lambda _: done.wait() and None
    try:
        assert versions() == (1, 1, 1)
    finally:
        done.set()


def test_a_cache_that_was_filled_file_by_file_starts_in_an_outage(hub, folder):
    for path in folder.iterdir():
        hf_hub_download(NAME, path.name)
    hub.calls.clear()
    hub.fail(503)
    assert versions() == (1, 1, 1)
    assert len(hub.calls) == len(set(hub.calls)) == 2
    with pytest.raises(FileNotFoundError, match=r"status 503.*HF_HUB_OFFLINE=1"):
        ModelSource(NAME).json("preprocessor_config.json")


def test_offline_a_file_that_is_known_to_exist_is_not_taken_as_absent(hub, tmp_path, monkeypatch):
    versions()
    next(tmp_path.glob("cache/*/snapshots/*/generation_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match=r"generation_config\.json .*OFFLINE is set"):
        versions()


def test_a_file_that_nobody_needs_may_fail(hub, folder):
    (folder / "trainer_state.json").write_text("{}")
    hub.push(NAME, folder)
    hub.fail(403, "trainer_state.json")
    assert versions() == (1, 1, 1)


def test_only_small_files_and_one_form_of_the_weights_are_fetched(hub, folder):
    wanted = sorted(path.name for path in folder.iterdir())
    (folder / "original").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "original/params.json", "a.png"):
        (folder / name).write_text("unused")
    hub.push(NAME, folder)
    ModelSource(NAME).json("config.json")
    assert hub.downloads() == [name for name in wanted if name != "model.safetensors"]
    versions(load_format="mistral")
    assert hub.downloads() == wanted


def test_shards_are_fetched_whatever_their_names(hub, folder, load):
    from safetensors.torch import load_file

    expected, shard = load(folder), "weights [1].safetensors"
    weight_map = dict.fromkeys(load_file(folder / "model.safetensors"), shard)
    (folder / "model.safetensors").rename(folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    hub.push(NAME, folder)
    torch.testing.assert_close(load(NAME), expected)


def test_a_deleted_branch_is_not_served_from_the_cache(hub, folder, tmp_path):
    versions()
    shutil.copy(ref := next(tmp_path.glob("cache/*/refs/main")), ref.with_name("gone"))
    with pytest.raises(FileNotFoundError, match=r"revision 'gone' .* status 404"):
        versions(revision="gone")


def test_a_tokenizer_has_a_revision_of_its_own(hub, folder, tmp_path):
    mark(folder, 2)
    hub.push(NAME, folder, "two")
    mark(folder, 3)
    hub.push("owner/words", folder)
    options = {"download_dir": tmp_path / "mine", "hf_token": "made-up"}
    assert versions(revision="two", **options) == (2, 2, 2)
    assert versions(tokenizer_revision="two", **options) == (1, 2, 1)
    assert versions(revision="two", tokenizer="owner/words", **options) == (2, 3, 2)
    assert {call.token for call in hub.calls if "owner" in call.path} == {"Bearer made-up"}
    assert not (tmp_path / "cache").exists()


def test_an_adapters_config_and_weights_are_of_one_commit(hub, tmp_path):
    def push(version):
        (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"r": version}))
        (tmp_path / "adapter/adapter_model.safetensors").write_text(str(version))
        hub.push("owner/adapter", tmp_path / "adapter")

    (tmp_path / "adapter").mkdir()
    push(1)
    source = ModelSource("owner/adapter")
    assert source.json("adapter_config.json") == {"r": 1}
    push(2)
    assert source.file("adapter_model.safetensors").read_text() == "1"


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_a_drafter_comes_from_its_own_revision(hub, tmp_path, method):
    model = save_tiny(tmp_path / "model", "llama")
    head = save_eagle3(tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    hub.push("owner/draft", head if method == "eagle3" else model, branch="v2")  # and no main
    draft = {"method": method, "model": "owner/draft", "num_speculative_tokens": 2}
    options = SMALL | {"skip_tokenizer_init": True}
    with pytest.raises(FileNotFoundError, match="'main'"):
        LLM(model, speculative_config=draft, **options)
    with LLM(model, speculative_config=draft | {"revision": "v2"}, **options) as llm:
        assert llm.llm_engine._core._speculation


def test_replicas_and_their_draft_models_resolve_no_branch(hub, tmp_path):
    hub.push("owner/draft", save_quick_llama(tmp_path / "draft"))
    draft = {"model": "owner/draft", "num_speculative_tokens": 2}
    answer(NAME, data_parallel_size=2, speculative_config=draft, max_num_seqs=2)
    paths = [call.path for call in hub.calls if "owner" in call.path]
    by_branch = [path for path in paths if path.count("/") == 4 or "/main" in path]
    assert by_branch == [f"/api/models/{NAME}", "/api/models/owner/draft"]
