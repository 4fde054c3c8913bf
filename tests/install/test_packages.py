"""What a user installs, outside the checkout. `./run nox -s install` builds dist/ and runs this.

FERRULE_TEST_ENVIRONMENT names an environment with only torch. The CPU's tests come first, so that
no other backend's dependencies can hide a missing one.
"""

import json
import os
import platform
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.hub import SMOL
from tests.support.server import serve
from tests.support.tiny_models import save_quick_llama

ROOT = Path(__file__).parents[2]
ENVIRONMENT = Path(os.environ.get("FERRULE_TEST_ENVIRONMENT", "")).resolve()
PYTHON, FERRULE = ENVIRONMENT / "bin/python", ENVIRONMENT / "bin/ferrule"
BACKENDS = sorted(path.parent.name for path in ROOT.glob("backends/*/pyproject.toml"))
FOLDERS = {"ferrule": "core"} | {f"ferrule_{name}": f"backends/{name}" for name in BACKENDS}
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."

pytestmark = pytest.mark.skipif(
    "FERRULE_TEST_ENVIRONMENT" not in os.environ, reason="run it with `./run nox -s install`"
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*command, **variables):
    words, env = [*map(str, command)], os.environ | variables
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{words}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def built(package, suffix):
    (path,) = ROOT.glob(f"dist/{package}-*{suffix}")
    return path


def wheel(package):
    return built(package, ".whl")


def git_url(package):
    return f"git+{ROOT.as_uri()}#subdirectory={FOLDERS[package]}"


def install(source, backend, *others):
    """The core and one backend, in the place of whichever were there."""
    run(PYTHON, "-m", "pip", "uninstall", "--yes", *FOLDERS)
    run(PYTHON, "-m", "pip", "install", source("ferrule"), source(f"ferrule_{backend}"), *others)


def committed(package):
    """The names of a package's files, with those that a link leads to."""
    folder = ROOT / FOLDERS[package] / "src"
    for name in run("git", "-C", folder, "ls-tree", "-r", "--name-only", "HEAD").splitlines():
        if (folder / name).is_symlink():
            inside = run("git", "-C", folder / name, "ls-tree", "-r", "--name-only", "HEAD")
            yield from (f"{name}/{each}" for each in inside.splitlines())
        else:
            yield name


@pytest.mark.parametrize("package", FOLDERS)
def test_an_archive_has_its_sources_and_the_licence(package):
    with tarfile.open(built(package, ".tar.gz")) as sdist:
        assert [member.name for member in sdist if member.issym() or member.islnk()] == []
    with zipfile.ZipFile(wheel(package)) as archive:
        (info,) = [each for each in zipfile.Path(archive).iterdir() if "dist-info" in each.name]
        assert (info / "licenses/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
        assert "\nLicense-Expression: Apache-2.0\n" in (info / "METADATA").read_text()
        names = {name for name in archive.namelist() if not name.startswith(info.name)}
    assert {name for name in names if not name.endswith((".so", "/"))} == set(committed(package))


def test_the_cpu_wheel_has_the_notices_of_what_it_links():
    with zipfile.ZipFile(wheel("ferrule_cpu")) as archive:
        (info,) = [each for each in zipfile.Path(archive).iterdir() if "dist-info" in each.name]
        assert "Redistributions in binary form" in (info / "licenses/nanobind/LICENSE").read_text()
        assert "MIT License" in (info / "licenses/robin_map/LICENSE").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="Linux")
def test_the_cpu_wheel_is_manylinux_and_bundles_no_library():
    assert "-manylinux_2_" in wheel("ferrule_cpu").name
    with zipfile.ZipFile(wheel("ferrule_cpu")) as archive:
        assert len([name for name in archive.namelist() if ".so" in name]) == 1


@pytest.mark.parametrize("source", [git_url, wheel])
def test_the_cpu_backend_generates_and_serves(source):
    install(source, "cpu")
    assert run(FERRULE, "generate", "--temperature=0", QUESTION).strip() == ANSWER
    with serve(SMOL, python=PYTHON) as server:
        messages = [{"role": "user", "content": QUESTION}]
        reply = server.client.chat.completions.create(model=SMOL, messages=messages, temperature=0)
    assert reply.choices[0].message.content == ANSWER


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 Linux")
@pytest.mark.parametrize(("processor", "isa"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_the_cpu_wheel_runs_on_an_older_processor(tmp_path, processor, isa):
    """qemu stops a program at any instruction that the processor lacks."""
    install(wheel, "cpu")
    program = PYTHON, Path(__file__).with_name("answer.py"), save_quick_llama(tmp_path / "model")
    blas = {"OPENBLAS_CORETYPE": processor}  # for NumPy, in case the host's is forced
    emulated = json.loads(run("qemu-x86_64", "-cpu", processor, *program, **blas))
    native = json.loads(run(*program, FERRULE_CPU_ISA=isa))
    assert emulated["isa"] == isa
    assert emulated["token_ids"] == native["token_ids"]
    assert emulated["logprobs"] == pytest.approx(native["logprobs"], abs=1e-3)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "cpu"])
def test_another_backend_plans_with_only_the_core(backend):
    install(wheel, backend, *["triton"] * (backend in ("rocm", "xpu")))  # their torch brings it
    small = "--device-memory=32GiB", "--max-model-len=256", "--max-num-seqs=4"
    assert "It fits" in run(FERRULE, "plan", "--shape=llama-3.2-1b", "--device", backend, *small)


def test_a_git_url_brings_the_shared_gpu_code():
    install(git_url, "cuda")
    run(PYTHON, "-c", "import ferrule_cuda.backend, ferrule_cuda._gpu.kernels.attention")
