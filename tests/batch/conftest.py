import json
from contextlib import nullcontext

import pytest

from ferrule import AsyncEngineArgs, AsyncLLMEngine
from ferrule.cli import main
from tests.batch.lines import TEMPLATE
from tests.support.hub import PYTHIA_14M, model_folder


@pytest.fixture(scope="module")
def engine():
    options = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_model_len": 256}
    model = str(model_folder(PYTHIA_14M))
    args = AsyncEngineArgs(model, served_model_name="m", chat_template=TEMPLATE, **options)
    with AsyncLLMEngine(args) as engine:
        yield engine


class Batch:
    """The command, in this process. Its runs share one real engine, to spare their start-ups.

    So the files of `model` are never loaded.
    """

    def __init__(self, folder):
        self.model = folder / "model"
        self.model.mkdir()
        for name in ("config.json", "generation_config.json", "model.safetensors"):
            (self.model / name).write_text("{}")
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.starts = []

    def run(self, lines=None, *flags):
        if isinstance(lines, list):
            lines = "".join(f"{line}\n" for line in lines).encode()
        if lines is not None:
            self.input.write_bytes(lines)
        words = ["-i", self.input, "-o", self.output, "--model", self.model, *flags]
        return main(["run-batch", *map(str, words)])

    def rows(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def batch(engine, tmp_path, monkeypatch):
    def start(args):
        batch.starts.append(args)
        return nullcontext(engine)

    batch = Batch(tmp_path)
    monkeypatch.setattr("ferrule.cli.batch.runner.AsyncLLMEngine", start)
    return batch
