import re
import subprocess
import sys
import tomllib

import pytest

from ferrule.conformance import CHECKS


def test_a_new_package_is_small_clean_and_right(ferrule, install, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ferrule("backend", "new", "acme-2")[0] == 0
    folder = tmp_path / "ferrule-acme-2"
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert sum(len(path.read_text().splitlines()) for path in files) < 150
    for words in (["check", "--select=E,F"], ["format", "--check"]):
        ruff = [sys.executable, "-m", "ruff", *words, "--isolated", "--line-length=100", folder]
        subprocess.run(ruff, check=True)

    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["name"] == "ferrule-acme-2"
    monkeypatch.syspath_prepend(folder / "src")
    install("new", f"from {project['entry-points']['ferrule.backends']['acme-2']} import *")
    status, out, _ = ferrule("backend", "check", "acme-2", "--only", "model/llama/bfloat16")
    assert status == 0
    count = sum(check.name.startswith("model/llama/bfloat16/") for check in CHECKS)
    assert re.search(rf"^model +pass +{count} ", out, re.M)


@pytest.mark.parametrize("name", ["", "Acme", "2x", "a_b", "a--b", "../up", 'a"\n', "x" * 33])
def test_a_bad_name_writes_nothing(ferrule, tmp_path, name):
    status, _, error = ferrule("backend", "new", name, "--directory", tmp_path / "out")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "lower-case letters" in error


@pytest.mark.parametrize("name", ["auto", "static"])
def test_a_name_in_use_is_refused(ferrule, tmp_path, name):
    assert "already has a meaning" in ferrule("backend", "new", name, "--directory", tmp_path)[2]


def test_nothing_is_overwritten(ferrule, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "is in the way" in ferrule("backend", "new", "acme", "--directory", tmp_path)[2]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
