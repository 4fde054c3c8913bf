"""`ferrule compile`, on the package that `ferrule backend new --compiled` writes."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from zipfile import ZipFile

import numpy as np
import pytest

import ferrule as package
from ferrule import LLM, SamplingParams
from ferrule.cli import main
from ferrule.conformance.engine_checks import compare
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.scenarios import alone
from ferrule.conformance.tiny_models import LLAMA
from ferrule.worker import discovery
from tests.pooling import tiny
from tests.support.logprobs import small_worker
from tests.support.tiny_models import save_tiny
from tests.training.policies import Policy, rows
from tests.training.test_routed_experts import assert_as_transformers

MODEL = replace(LLAMA, windows=(None,))
SIZES = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 1, "max_logprobs": -1}
FLAGS = [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
BLOCKS = "--num-gpu-blocks-override=20"


@pytest.fixture(scope="module")
def acme(tmp_path_factory):
    folder = tmp_path_factory.mktemp("acme")
    assert main(["backend", "new", "--compiled", "acme-3", f"--directory={folder}"]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "src")
        (record,) = import_module("ferrule_acme_3.plugin").ferrule_backends()
        found = [*discovery.discover(), discovery.Candidate(record.name, "", record)]
        patch.setattr(discovery, "discover", lambda: found)
        yield import_module("ferrule_acme_3.backend")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    MODEL.save(folder := tmp_path_factory.mktemp("llama"))
    return folder


def compile_without_a_chip(acme, folder, path, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(acme, "handle")  # which makes every buffer and upload
        assert main(["compile", str(folder), "--device=acme-3", f"-o{path}", *flags]) == 0
    return path


@pytest.fixture(scope="module")
def programs(acme, folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "llama.zip"
    return compile_without_a_chip(acme, folder, path, BLOCKS, *FLAGS)


@pytest.fixture
def start(acme, folder, programs, monkeypatch):
    monkeypatch.setattr(acme.ChipGraphs, "build", lambda *_: pytest.fail("it compiled"))
    usual = {"compiled_programs": str(programs), "num_blocks": None, **SIZES}
    return partial(small_worker, folder=folder, device="acme-3", **usual)


def test_a_start_from_the_file_compiles_nothing_and_is_right(start):
    with start() as worker:
        assert worker.info.num_blocks == 20
        for each in alone(worker):
            compare(each, ReferenceModel(MODEL).logprobs(each.input_ids).numpy(), 1e-4, "float64")


@pytest.mark.parametrize("change", [{"mlp_size": 64}, {"is_tied": False}])
def test_another_model_is_refused(start, tmp_path, change):
    replace(MODEL, **change).save(tmp_path)
    with pytest.raises(ValueError, match=r"compiled for the model '.*llama.*no program for the"):
        start(folder=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_model_len": 64}, "max_model_len=256, and this engine has 64"),
        ({"num_blocks": 21}, "num_gpu_blocks_override=20, and this engine has 21"),
        ({"device": "static"}, "the static backend does not keep its programs in files"),
        ({"compiled_programs": "absent.zip"}, "'absent.zip' cannot be read"),
        ({"compiled_programs": __file__}, "cannot be read .File is not a zip file"),
    ],
)
def test_other_arguments_are_refused(start, change, message):
    with pytest.raises(ValueError, match=message):
        start(**change)


def test_another_version_is_refused(start, acme, monkeypatch):
    monkeypatch.setattr(acme.ChipGraphs, "version", "9")
    with pytest.raises(
        ValueError, match=r"backend_version='0.1.0 .* has '9'; run `ferrule compile"
    ):
        start()
    monkeypatch.setattr(package, "__version__", "99.0")
    with pytest.raises(ValueError, match=r"ferrule_version='.*', and this engine has '99.0'"):
        start()


@pytest.mark.slow
def test_a_damaged_file_is_refused(start, programs, tmp_path):
    data, path = bytearray(programs.read_bytes()), tmp_path / "damaged.zip"
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(ValueError, match="cannot be read"):
        start(compiled_programs=str(path))
    with ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps([]))
    with pytest.raises(ValueError, match="is not a file of programs"):
        start(compiled_programs=str(path))


def test_the_engine_argument_reaches_the_worker(acme, folder, programs):
    with pytest.raises(ValueError, match=r"compiled_programs=.*llama.zip' was compiled with"):
        LLM(folder, device="acme-3", compiled_programs=programs, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device=acme-3"], "pass --kv-cache-memory-bytes or --num-gpu-blocks-override"),
        (["--device=cpu", BLOCKS], "the cpu backend does not keep its programs in files"),
        (["--device=xla", BLOCKS], "cannot compile for xla here: "),
        (["--device=acme-3", BLOCKS, "-oabsent/x.zip"], "in a folder that exists"),
        (["--device=acme-3", BLOCKS], "the compiler broke"),
    ],
)
def test_a_failure_leaves_the_old_file(
    ferrule, acme, folder, tmp_path, monkeypatch, flags, message
):
    def build(*_):
        raise RuntimeError("the compiler broke")

    monkeypatch.setattr(acme.ChipGraphs, "build", build)
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    (path := tmp_path / "old.zip").write_text("old")
    status, _, error = ferrule("compile", folder, f"-o{path}", *flags)
    assert (status, [each.read_text() for each in tmp_path.iterdir()]) == (1, ["old"])
    assert message in error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2", "llama"])
def test_states_and_a_sampler_on_the_chip(acme, tmp_path, monkeypatch, name):
    monkeypatch.setattr(acme.Acme3Backend, "features", acme.Backend.features | {"recurrent"})
    monkeypatch.setattr(acme.ChipGraphs, "samples_on_host", name == "lfm2")
    folder, path = save_tiny(tmp_path / "model", name), tmp_path / "programs.zip"
    compile_without_a_chip(acme, folder, path, "--kv-cache-memory-bytes=1000000", *FLAGS)
    tokens = []
    for settings in ({"compiled_programs": str(path), "num_blocks": None}, {}):
        with small_worker(folder, "acme-3", **SIZES, **settings) as worker:
            tokens.append([each.output_ids for each in alone(worker)])
            assert worker._runner.graphs.num_compilations() == (not settings)
    assert tokens[0] == tokens[1]


def test_processed_logprobs_and_routed_experts_are_in_the_programs(acme, tmp_path, monkeypatch):
    features = acme.Backend.features | {"processed_logprobs"}
    monkeypatch.setattr(acme.Acme3Backend, "features", features)
    monkeypatch.setattr(acme.ChipGraphs, "samples_on_host", False)
    policy = Policy(save_tiny(tmp_path / "model", "qwen3_moe", num_hidden_layers=1))
    settings = SIZES | {"logprobs_mode": "processed_logprobs", "num_gpu_blocks_override": 20}
    flags = "--logprobs-mode=processed_logprobs", "--enable-return-routed-experts", BLOCKS, *FLAGS
    path = compile_without_a_chip(acme, policy.folder, tmp_path / "programs.zip", *flags)
    settings |= {"device": "acme-3", "compiled_programs": path}
    with policy.start(**settings, enable_return_routed_experts=True) as llm:
        params = SamplingParams(top_k=1, max_tokens=3, logprobs=0, ignore_eos=True)
        outputs = llm.generate([[7, 200, 31]], params, use_tqdm=False)
    assert [[*row.values()] for row in rows(outputs)] == [[0]] * 3  # nothing else could be sampled
    assert_as_transformers(policy, outputs)


def test_a_pooling_model_starts_from_its_file_and_no_other(acme, programs, tmp_path, monkeypatch):
    monkeypatch.setattr(acme.Acme3Backend, "features", acme.Backend.features | {"pooling"})
    tiny.save(folder := tmp_path / "bert", "bert", num_hidden_layers=1)
    sizes = {"max_model_len": 16, "max_num_batched_tokens": 16}
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in sizes.items()]
    path = compile_without_a_chip(acme, folder, tmp_path / "bert.zip", "--dtype=float32", *flags)
    monkeypatch.setattr(acme.ChipGraphs, "build", lambda *_: pytest.fail("it compiled"))
    start, texts = partial(tiny.start, folder, device="acme-3", **sizes), ["Hi", "Hello there"]
    with start(compiled_programs=path) as llm:
        ours = tiny.rows(llm.embed(texts, use_tqdm=False))
    with start(device="cpu") as llm:
        np.testing.assert_allclose(ours, tiny.rows(llm.embed(texts, use_tqdm=False)), atol=1e-5)
    with pytest.raises(ValueError, match="has no program for the layers"):
        start(compiled_programs=path, pooler_config={"pooling_type": "LAST"})
    with pytest.raises(ValueError, match="was compiled with"):
        start(compiled_programs=programs)


@pytest.mark.slow
def test_the_new_package_is_clean(acme):
    for words in (["check", "--select=E,F"], ["format", "--check"]):
        ruff = [sys.executable, "-m", "ruff", *words, "--isolated", "--line-length=100"]
        subprocess.run([*ruff, acme.__file__], check=True)


@pytest.mark.slow
def test_the_new_package_conforms_in_its_own_parts(ferrule, acme):
    paths = ["buffers", "memory", "model/llama/float32"]
    status, out, _ = ferrule("backend", "check", "acme-3", *(f"--only={path}" for path in paths))
    assert status == 0, out
    assert re.search(r"^model +pass ", out, re.M)
