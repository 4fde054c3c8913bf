"""What may change between a run and its resumption, and what may not."""

import os
import shutil
from dataclasses import dataclass

import pytest

from ferrule import AsyncEngineArgs
from ferrule.api.options import option
from ferrule.cli.batch import runner
from ferrule.cli.batch.settings import Settings
from ferrule.server.args import ServerArgs
from ferrule.server.service import Service
from ferrule.text import checks
from tests.batch.lines import line
from tests.gguf.files import tiny_llama, write
from tests.support.hub import mock_hub


@pytest.fixture
def resumes(batch, capsys):
    """Whether a run goes on from the last. A refusal must leave the file as it was."""

    def resumes(*flags):
        before = batch.output.read_bytes()
        status = batch.run(None, *flags)
        assert batch.output.read_bytes() == before
        assert status == 0 or "cannot resume" in capsys.readouterr().err
        return status == 0

    return resumes


def test_flags_that_change_answers_are_refused_and_no_others(batch, resumes):
    batch.run([line("a")])
    refused = [
        *("--max-model-len=128", "--model-impl=transformers", "--disable-sliding-window"),
        *('--backend-options={"quantize_activations": false}', "--response-role=model"),
        *("--trust-special-tokens", "--trust-remote-code", "--seed=1", "--dtype=float16"),
        *('--mm-processor-kwargs={"num_crops": 4}', "--chat-template={{ messages }}"),
        *("--generation-config=vllm", "--load-format=dummy", "--return-tokens-as-token-ids"),
    ]
    assert [flag for flag in refused if resumes(flag)] == []
    harmless = [
        *("--device=static", "--max-num-seqs=2", "--tensor-parallel-size=2", "--enforce-eager"),
        *("--max-body-bytes=9999", "--hf-token=made-up", "--dtype=auto", "--hf-overrides={}"),
    ]
    assert [flag for flag in harmless if not resumes(flag)] == []


def key_of(args):
    with Settings(args, ServerArgs()) as settings:
        return settings.key


def test_a_future_option_counts_once_it_is_set(batch):
    @dataclass
    class Later(AsyncEngineArgs):
        novelty: bool = option(False, checks.flag, "")

    today = key_of(AsyncEngineArgs(batch.model))
    assert key_of(Later(batch.model)) == today != key_of(Later(batch.model, novelty=True))


def test_the_digest_never_changes(batch):
    """Users' files hold it."""
    assert key_of(AsyncEngineArgs(batch.model, max_model_len=64, dtype="half")) == "1ce91714"


@pytest.mark.parametrize(
    "name",
    [
        *("model/model.safetensors", "model/config.json", "model/generation_config.json"),
        *("words/tokenizer.json", "words/chat_template.jinja", "template.jinja"),
        *("sql/adapter_model.safetensors", "sql/adapter_config.json"),
        *("sampling/generation_config.json", "model/modeling.py"),
    ],
)
def test_a_file_counts_by_its_bytes(batch, resumes, tmp_path, monkeypatch, name):
    monkeypatch.setattr("ferrule.cli.batch.settings._PIECE_BYTES", 4)
    monkeypatch.setattr("ferrule.cli.batch.settings._READ_BYTES", 2)
    # The shared engine has no adapters.
    monkeypatch.setattr(runner, "Service", lambda engine, _: Service(engine, ServerArgs()))
    monkeypatch.chdir(tmp_path)
    for folder in ("words", "sql", "sampling"):
        shutil.copytree(batch.model, tmp_path / folder)
    (tmp_path / "template.jinja").write_text("{}")
    flags = ["--tokenizer=words", "--generation-config=sampling", "--trust-remote-code"]
    flags += ["--chat-template=template.jinja", "--enable-lora", "--lora-modules", "sql=sql"]
    (path := tmp_path / name).write_text('{"top_k": 1}')
    stamp = path.stat()
    batch.run([line("a")], *flags)
    path.write_text('{"top_k": 2}')
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert not resumes(*flags)
    path.write_text('{"top_k": 1}')
    assert resumes(*flags)


def test_a_folder_may_be_copied_and_hold_other_files(batch, resumes, tmp_path):
    batch.run([line("a")])
    copy = shutil.copytree(batch.model, tmp_path / "copy", copy_function=shutil.copy)
    for name in ("README.md", "results.json", "notes.txt", "trainer_state.json", "run.py"):
        (copy / name).write_text("{}")
    assert resumes("--model", copy)
    (copy / "chat_template.jinja").write_text("{}")
    assert not resumes("--model", copy)


def test_every_part_of_a_gguf_model_counts(batch, resumes, tmp_path):
    metadata, tensors = tiny_llama()
    write(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=4)
    flags = ["--model", tmp_path / "m-00001-of-00003.gguf"]
    batch.run([line("a")], *flags)
    assert resumes(*flags)
    tensors["blk.0.ffn_norm.weight"][-1] = 2
    write(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=4)
    assert not resumes(*flags)


def test_a_model_on_the_hub_counts_by_its_commit(batch, resumes, tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        commit = hub.push("owner/m", batch.model)
        batch.run([line("a")], "--model=owner/m")
        assert batch.starts[0].revision == commit
        assert resumes("--model=owner/m")
        hub.push("owner/m", batch.model)
        assert not resumes("--model=owner/m")
        assert resumes("--model=owner/m", "--revision", commit)
