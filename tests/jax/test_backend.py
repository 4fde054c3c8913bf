"""One tiny model from a compiled file, and what the package promises."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import jax
import pytest

import ferrule_jax
from ferrule.backend import Options
from ferrule.cli import main
from ferrule.conformance.engine_checks import compare
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.scenarios import batched, cached
from ferrule.conformance.tiny_models import QWEN2
from ferrule.worker.discovery import find_record
from ferrule_jax.backend import JaxBackend
from ferrule_jax.runtime import JaxMemory
from tests.kit import feature_table
from tests.support.logprobs import small_worker

SIZES = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 16, "max_logprobs": -1}
NUM_BLOCKS = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its two layers share one cache tensor, so a step writes to it again after reading it."""
    QWEN2.save(folder := tmp_path_factory.mktemp("qwen2"))
    return folder


@pytest.fixture(scope="module")
def programs(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "qwen2.zip"
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
    flags += ["--device=jax", "--dtype=float32", f"--num-gpu-blocks-override={NUM_BLOCKS}"]
    assert main(["compile", str(folder), *flags, f"--output={path}"]) == 0
    return path


def test_it_matches_float64_and_updates_the_cache_in_place(folder, programs, monkeypatch):
    def compile(self, real=jax.stages.Lowered.compile):
        executables.append(real(self))
        return executables[-1]

    executables, reference = [], ReferenceModel(QWEN2)
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    settings = {"compiled_programs": str(programs), "num_blocks": NUM_BLOCKS, **SIZES}
    with small_worker(folder, "jax", **settings) as worker:
        cache = max(jax.live_arrays(), key=lambda array: array.nbytes)
        address, size = cache.unsafe_buffer_pointer(), cache.nbytes
        assert cache.shape[0] >= NUM_BLOCKS * worker.info.block_size
        for completion in (*batched(worker), *cached(worker)):
            compare(completion, reference.logprobs(completion.input_ids).numpy(), 1e-4, "float64")
        (now,) = (array for array in jax.live_arrays() if array.nbytes == size)
        assert cache.is_deleted()
        assert now.unsafe_buffer_pointer() == address
    step = executables[-1].memory_analysis()
    assert step.temp_size_in_bytes < size / 4
    assert step.alias_size_in_bytes >= size


def test_a_program_is_lowered_for_a_tpu_too(programs):
    with ZipFile(programs) as archive:
        (code,) = (archive.read(name) for name in archive.namelist() if name != "manifest.json")
    exported = jax.export.deserialize(bytearray(code))
    assert exported.platforms == ("cpu", "tpu")
    products = [line for line in exported.mlir_module().splitlines() if ".dot_general " in line]
    assert {"precision = [HIGHEST, HIGHEST]" in line for line in products} == {True}


def test_a_chips_own_memory_sizes_the_cache(monkeypatch):
    chip = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**35, "bytes_in_use": 2**33})
    monkeypatch.setattr(jax, "local_devices", lambda: [chip])
    memory = JaxMemory(SimpleNamespace(options=Options(memory_utilization=0.5)))
    assert memory.free_bytes() == 7.5 * 2**30


def test_it_is_used_only_when_named():
    assert find_record("jax").priority < 0


def test_metadata_queries_and_telemetry_are_off_before_jax_loads():
    names = "TPU_SKIP_MDS_QUERY", "ENABLE_RUNTIME_UPTIME_TELEMETRY"
    program = (
        "import os, sys\n"
        "def watch(event, args):\n"
        "    if event == 'import' and args[0] == 'jax':\n"
        f"        print(*map(os.environ.get, {names}), flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(watch)\n"
        "import ferrule_jax.backend"
    )
    variables = {name: value for name, value in os.environ.items() if name not in names}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables) == b"1 0\n"


def test_the_table_of_features_reads_all_that_it_declares():
    assert feature_table.declared("jax") == feature_table.words_of(JaxBackend(Options()))


def test_it_imports_nothing_private():
    """import-linter runs where this package is not installed."""
    names = set()
    for path in Path(ferrule_jax.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}:" if isinstance(node, ast.ImportFrom) else ""
                names |= {package + each.name for each in node.names}
    assert {n.partition(":")[0] for n in names if n.startswith("ferrule")} == {"ferrule.backend"}
    assert [name for name in names if "._" in name or ":_" in name] == []
