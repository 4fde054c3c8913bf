"""One tiny model on ONNX Runtime, from a compiled file. `nox -s onnx` has the rest."""

import os
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import onnx
import pytest
import torch

import ferrule_onnx
from ferrule import LLM
from ferrule.backend import Sampler
from ferrule.cli import main
from ferrule.conformance.engine_checks import compare
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.scenarios import batched, cached
from ferrule.conformance.tiny_models import QWEN2
from ferrule.worker.discovery import discover
from ferrule_onnx import runtime
from tests.support.logprobs import greedy_completions, small_worker

SIZES = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 16, "max_logprobs": -1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its two layers, of which one has a window, share one cache tensor."""
    QWEN2.save(folder := tmp_path_factory.mktemp("qwen2"))
    return folder


@pytest.fixture(scope="module")
def programs(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "qwen2.zip"
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
    flags += ["--device=onnx", "--num-gpu-blocks-override=64", f"--output={path}"]
    assert main(["compile", str(folder), *flags]) == 0
    return path


def test_it_matches_float64_and_compiles_nothing(folder, programs):
    reference = ReferenceModel(QWEN2)
    with small_worker(folder, "onnx", compiled_programs=str(programs), **SIZES) as worker:
        for completion in (*batched(worker), *cached(worker)):
            compare(completion, reference.logprobs(completion.input_ids).numpy(), 1e-4, "float64")
        assert [bucket.num_tokens for bucket in worker.info.buckets.shapes] == [1, 16]
        assert worker._runner.graphs.num_compilations() == 0


def test_one_row_is_sampled_on_one_thread(folder, programs, monkeypatch, request):
    def sample(self, logits, sampling, real=Sampler.sample):
        seen.add((len(logits), torch.get_num_threads()))
        return real(self, logits, sampling)

    monkeypatch.setattr(Sampler, "sample", sample)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    with small_worker(folder, "onnx", compiled_programs=str(programs), **SIZES) as worker:
        seen = set()
        torch.set_num_threads(2)
        greedy_completions(worker, [[1, 2, 3]], 2)
    assert (seen, torch.get_num_threads()) == ({(16, 2), (1, 1)}, 2)


def test_no_program_holds_a_weight_or_copies_the_cache(programs):
    with ZipFile(programs) as archive:
        models = [archive.read(name) for name in archive.namelist() if name != "manifest.json"]
    assert len(models) == 2
    for graph in (onnx.load_from_string(model).graph for model in models):
        assert not graph.initializer
        in_place = {each.name for each in graph.output if each.name.startswith("cache_0@")}
        assert {n.output[0] for n in graph.node if n.op_type == "ScatterND"} == in_place
        readers = [n.op_type for n in graph.node if {"cache_0", *in_place} & {*n.input}]
        kind = {"OneToken", "PagedAttention"}.intersection(readers).pop()
        assert Counter(readers) == {"ScatterND": 2, "Shape": 2, kind: 2}


@pytest.mark.slow
def test_the_runtime_leaves_weights_where_a_gemm_does_not_repack_them(
    folder, programs, tmp_path, monkeypatch
):
    def options(real=runtime.ort.SessionOptions):
        made = real()
        made.optimized_model_filepath = str(tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx")
        return made

    monkeypatch.setattr(runtime.ort, "SessionOptions", options)
    with small_worker(folder, "onnx", compiled_programs=str(programs), **SIZES):
        graph = onnx.load(tmp_path / "0.onnx").graph  # of the larger bucket
    firsts = [node.input[0] for node in graph.node if node.op_type.endswith("Gemm")]
    assert len(firsts) == 2 * 4 + 1
    assert all(name.endswith("_weight") for name in firsts)


def test_a_missing_provider_is_refused_and_not_replaced(folder):
    options = {"backend_options": {"provider": "AcmeExecutionProvider"}}
    with pytest.raises(ValueError, match=r"no provider 'AcmeEx.*use one of .*CPUExecutionProvider"):
        LLM(folder, device="onnx", skip_tokenizer_init=True, **options)


def test_it_is_used_only_when_named():
    (record,) = (each.record for each in discover() if each.name == "onnx")
    assert record.priority < 0


@pytest.mark.slow
def test_telemetry_is_off_before_the_runtime_loads():
    program = (
        "import os, sys\n"
        "def watch(event, args):\n"
        "    if event == 'import' and args[0] == 'onnxruntime':\n"
        "        print(os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(watch)\n"
        "import ferrule_onnx.backend"
    )
    variables = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables) == b"1\n"


def test_it_is_a_short_example():
    files = Path(ferrule_onnx.__file__).parent.glob("*.py")
    assert sum(len(path.read_text().splitlines()) for path in files) < 400
