import io
import itertools
import json
import signal
import subprocess
import sys

import pytest

import ferrule
from ferrule.cli import main
from ferrule.cli.bench.shapes import ALL_SHAPES
from ferrule.cli.bench.workloads import OFFLINE_WORKLOADS, WORKLOADS, Timed
from ferrule.models.config import ModelConfig
from ferrule.models.zoo import find_family
from tests.support.text import PYTHIA

ON_PYTHIA = ["--model", PYTHIA, "--device", "cpu"]


def test_chat_remembers_what_was_said(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("My name is Ada.\n\nWhat is my name?\n"))
    flags = ["--device=cpu", "--temperature", "0", "--max_tokens=16", "--max-model-len", "256"]
    assert main(["chat", *flags]) == 0
    answers = capsys.readouterr().out.splitlines()
    assert "Ada" in answers[-1]
    assert "<|" not in "".join(answers)


def test_a_base_model_continues_the_text_and_says_so(capsys, caplog):
    assert main(["generate", *ON_PYTHIA, "--temperature=0", "--max-tokens=5", "a_b --c_d"]) == 0
    with ferrule.LLM(PYTHIA, device="cpu") as llm:
        (output,) = llm.generate("a_b --c_d", ferrule.SamplingParams(temperature=0, max_tokens=5))
    assert capsys.readouterr().out == output.outputs[0].text + "\n"
    assert "no chat template" in caplog.text


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["generate", "--max_tokns", "3", "Hi"], "did you mean '--max-tokens'"),
        (["generate", "--top-p", "nan", "Hi"], "top_p must be"),
        (["generate", "two", "words"], "quotes"),
        (["generate", ""], "not empty"),
        (["generate", "--cpu-offload-gb", "1", "Hi"], "offloading"),
        (["generate", "--model", "./no/such/folder", "Hi"], "not a folder"),
        (["generate", "--model", PYTHIA, "--device", "abacus", "Hi"], "installed backends"),
        (["bench", "--workloads", "singel"], "one of 'single'"),
        (["bench", "--json", "/no/such/folder/out.json"], "cannot be written"),
    ],
)
def test_a_users_error_is_one_line(words, error, capsys):
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(words))
    out, err = capsys.readouterr()
    assert caught.value.code in (1, 2)
    assert (out, err.count("\n")) == ("", 1)
    assert error in err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE])
def test_an_interrupt_or_a_closed_pipe_is_quiet(ending):
    endless = ["--ignore-eos", "--max-tokens=2000"]
    command = [sys.executable, "-m", "ferrule", "generate", *ON_PYTHIA, *endless, "Hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        if ending == signal.SIGINT:
            process.send_signal(ending)
        else:
            process.stdout.close()
        log = process.stderr.read().decode()
    assert process.returncode == 128 + ending
    assert all(line.startswith(("INFO", "WARNING")) for line in log.splitlines() if line), log


def test_backends_are_listed_or_the_way_to_install_one(monkeypatch, capsys):
    assert main(["backends"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["cpu", "usable"] in rows
    monkeypatch.setattr("ferrule.worker.discovery.entry_points", lambda group: [])
    assert main(["backends"]) == 1
    assert "pip install ./backends/cpu" in capsys.readouterr().err


def test_the_version_is_the_distributions(capsys):
    from importlib.metadata import version

    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"ferrule {version('ferrule')}\n"


def test_bench_times_a_shape_beside_transformers(tmp_path, capsys):
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    flags = [
        "--shape=pythia-2.8b",
        "--hf-overrides",
        json.dumps(small | {"num_attention_heads": 2}),
    ]
    flags += ["--device=cpu", "--dtype=float32", "--workloads=cpu_prefill,cpu_single"]
    flags += ["--repeats=1", "--warm-up=none", "--compare=transformers"]
    assert main(["bench", *flags, "--json", str(tmp_path / "out.json")]) == 0
    prefill, single = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (prefill["tokens"], single["tokens"]) == (512, 128)
    (ours,), (theirs,) = single["ferrule"]["seconds"], single["transformers"]["seconds"]
    assert single["ratio"] == pytest.approx(theirs / ours)
    assert f"{128 / ours:,.1f}" in capsys.readouterr().out


def test_workloads_are_those_of_the_published_figures():
    mixed = WORKLOADS["mixed"]
    assert mixed.num_counted(mixed.jobs(0)) == 140_797
    assert mixed.jobs(1)[0].prompt_ids[:3] == [5360, 26999, 13055]


def test_each_turn_of_a_session_goes_on_from_its_own_reply():
    sessions, turns = OFFLINE_WORKLOADS["sessions"], []

    def generate(jobs):
        turns.append([job.prompt_ids for job in jobs])
        return Timed(2.0, [[index] * job.max_tokens for index, job in enumerate(jobs)])

    assert sessions.run(jobs := sessions.jobs(0), generate) == 10.0
    assert sessions.num_counted(jobs) == 24 * 5 * 120
    assert len({tuple(prompt[:6000]) for prompt in turns[0]}) == 1
    for before, after in itertools.pairwise(turns):
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            assert new[: len(old) + 120] == old + [index] * 120
            assert 500 <= len(new) - len(old) - 120 <= 2500


@pytest.mark.parametrize("name", ALL_SHAPES)
def test_every_shape_is_a_model_of_the_zoo(name):
    family = find_family(ModelConfig(name, ALL_SHAPES[name]))
    assert family.outline.num_layers == ALL_SHAPES[name]["num_hidden_layers"]
