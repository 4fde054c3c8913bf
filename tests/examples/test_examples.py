"""The programs in examples/, on their real models. tests/ray runs ray_data.py."""

import io
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from ferrule.cli import main as ferrule
from tests.support.hub import SMOL, model_folder
from tests.support.server import serve

EXAMPLES = Path(__file__).parents[2] / "examples"
FRANCE = "What is the capital of France?"


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one in this process, which saves importing torch again, and returns what it printed."""

    def run(name, *words, stdin=""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_offline_batch(example):
    printed = example("offline_batch.py", FRANCE, "What is the capital of Italy?", "--max-tokens=8")
    first, second = printed.strip().split("\n\n")
    assert first.startswith(f"Q: {FRANCE}\nA: The capital of France is Paris.")
    assert "Rome" in second


def test_chat_client_keeps_the_conversation(example):
    with serve(model_folder(SMOL), "--max-model-len=1024") as server:
        lines = f"{FRANCE}\nAnd of Italy?\n"
        printed = example(
            "chat_client.py", f"--url={server.url}/v1", "--temperature=0", stdin=lines
        )
    first, second = printed.split("\n", 1)
    assert "Paris" in first
    assert "Rome" in second


def test_images(example, tmp_path):
    picture = Image.new("RGB", (200, 200), "white")
    ImageDraw.Draw(picture).circle((100, 100), 70, "blue")
    picture.save(path := tmp_path / "circle.png")
    assert "blue" in example("images.py", path, "What color is the circle?").lower()


def test_json_output(example):
    printed = example("json_output.py", "Ada is 36 years old and lives in London.")
    assert printed == "Person(name='Ada', age=36, city='London')\n"


def test_the_outside_backend_installs_and_conforms(tmp_path, monkeypatch, capsys):
    sources = shutil.copytree(EXAMPLES / "outside_backend", tmp_path / "sources")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", sources]
    subprocess.run(pip, check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    from ferrule_numpy.backend import NumpyLinear

    layers, forward = set(), NumpyLinear.forward
    monkeypatch.setattr(NumpyLinear, "forward", lambda *args: layers.add(args[0]) or forward(*args))
    assert ferrule(["backend", "check", "numpy", "--only", "model/llama/float32"]) == 0
    assert re.search(r"^model +pass", capsys.readouterr().out, re.M)
    assert layers


@pytest.mark.slow
def test_ask_a_folder(example, tmp_path):
    (tmp_path / "pets.md").write_text("# Pets\n\nOur cat is called Biscuit. She sleeps all day.")
    (tmp_path / "travel.txt").write_text("The train to Lyon leaves at noon.\n\nBring a coat.")
    printed = example("ask_a_folder.py", tmp_path, "What is the cat called?", "--max-tokens=16")
    assert "Biscuit" in printed
    assert f"Sources: {tmp_path / 'pets.md'}" in printed
