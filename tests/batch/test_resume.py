import fcntl
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ferrule.server.service import Service
from tests.batch.lines import choice, line
from tests.support.hub import PYTHIA_14M, mock_hub
from tests.support.server import has_ended, wait_for
from tests.support.text import write_tiny_model

ABC = [line(name) for name in "abc"]


def test_a_file_cut_anywhere_keeps_its_whole_rows(batch):
    """A reply has a random id, so an equal row is a kept one."""
    batch.run(ABC)
    whole, rows = batch.output.read_bytes(), batch.rows()
    second = whole.index(b"\n") + 1
    for size in (0, 1, second - 2, second - 1, second, second + 5, second + 22, second + 200):
        batch.output.write_bytes(whole[:size] + b"\0" * (size % 2))
        assert batch.run() == 0
        assert [choice(row) for row in batch.rows()] == [choice(row) for row in rows]
        assert [row in rows for row in batch.rows()] == [size >= second - 1, False, False]


def test_a_finished_batch_is_left_as_it_is_and_loads_no_model(batch):
    batch.run([*ABC, "nonsense"])
    whole = batch.output.read_bytes()
    batch.output.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"))
    assert batch.run() == 0
    assert (batch.output.read_bytes(), len(batch.starts)) == (whole, 1)


def test_lines_may_be_mended_added_moved_and_respaced(batch):
    batch.run([line("a"), line("b", prompt="b", top_p=7), "nonsense", line("c")])
    a, _, _, c = batch.rows()
    respaced = json.dumps(json.loads(line("a")), sort_keys=True, separators=(",", ":"))
    assert batch.run("\n".join([line("c"), line("new"), line("b"), respaced]).encode("utf-16")) == 0
    rows = batch.rows()
    assert [(row["custom_id"], row["error"]) for row in rows[1:3]] == [("new", None), ("b", None)]
    assert (rows[0], rows[3], len(rows)) == (c, a, 4)


def test_a_resumed_run_draws_other_samples(batch):
    batch.run(ABC[:1])
    batch.run(ABC)
    assert batch.starts[0].seed == 0 != batch.starts[1].seed


@pytest.mark.parametrize(
    ("lines", "flags", "reason"),
    [
        ([line("a"), line("b", prompt="changed"), line("c")], [], "line 2 answers a request, 'b'"),
        (ABC[:2], [], "line 3 answers a request, 'c'"),
        ([line("a", prompt="takes its id"), *ABC], [], "line 1 answers a request, 'a'"),
        (ABC, ["--kv-cache-dtype=fp8"], "other flags"),
    ],
)
def test_another_batchs_answers_are_neither_mixed_nor_lost(batch, capsys, lines, flags, reason):
    batch.run(ABC)
    before = batch.output.read_bytes()
    assert batch.run(lines, *flags) == 1
    assert reason in capsys.readouterr().err
    assert batch.output.read_bytes() == before
    assert batch.run(lines, *flags, "--overwrite") == 0
    assert len(batch.rows()) == len(lines)
    assert not set(before.splitlines()) & set(batch.output.read_bytes().splitlines())


@pytest.mark.parametrize(
    "contents",
    [
        b"my notes",
        b"{}",
        b"{\n",
        b"\xff\xfe{\0",
        b'{"id": "batch_req_0123abcd", "custom_id": "a", "error": null}\n',
        b'{"id": "batch_req_0123abcd", "custom_id": "a", "resp',
    ],
)
def test_an_unrelated_file_is_untouched(batch, capsys, contents):
    batch.output.write_bytes(contents)
    assert batch.run(ABC) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert batch.output.read_bytes() == contents


def test_the_input_and_a_file_in_use_are_never_overwritten(batch, capsys):
    batch.run(ABC)
    before = batch.input.read_bytes(), batch.output.read_bytes()
    assert batch.run(None, "--overwrite", "-o", str(batch.input)) == 1
    assert "is the input too" in capsys.readouterr().err
    with batch.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert batch.run(None, "--overwrite") == 1
    assert "another run" in capsys.readouterr().err
    assert (batch.input.read_bytes(), batch.output.read_bytes()) == before


def test_overwrite_waits_until_the_model_has_loaded(batch, monkeypatch):
    batch.run(ABC)
    before = batch.output.read_bytes()
    monkeypatch.undo()
    assert batch.run(None, "--overwrite") == 1
    assert batch.output.read_bytes() == before


def test_a_linked_private_output_stays_so(batch, tmp_path):
    (tmp_path / "real").touch(0o600)
    batch.output.symlink_to("real")
    batch.run([line("a"), "finishes first"])
    assert batch.output.is_symlink()
    assert batch.output.stat().st_mode & 0o777 == 0o600
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "model", "out.jsonl", "real"}


def test_a_file_that_release_0_1_0_wrote_resumes_whole(batch, tmp_path, capsys):
    """That release made it with these flags. It must never be made again."""
    flags = ["--model", PYTHIA_14M, "--dtype=float32", "--max-model-len=256"]
    flags += ["--chat-template={{ messages[0].content }}"]
    flags += ['--override-generation-config={"top_k": 5}']
    folder = Path(__file__).with_name("release_0_1_0")
    requests = (folder / "requests.jsonl").read_text().splitlines()
    old = (folder / "results.jsonl").read_bytes()
    answers = [row for row in old.splitlines() if json.loads(row)["error"] is None]
    batch.output.write_bytes(old + old[:60])  # as a crash would leave it
    with mock_hub(tmp_path / "cache") as hub:
        hub.push(PYTHIA_14M, batch.model)
        assert batch.run(requests, *flags, "--dtype=float16") == 1
        for added in (["a"], ["a", "b"]):
            assert batch.run([*requests, *map(line, added)], *flags) == 0
            rows = batch.output.read_bytes().splitlines()
            assert ([*rows[:2], rows[3]], len(rows)) == (answers, 4 + len(added))
        assert batch.run(None, *flags, "--max-model-len=128") == 1  # the new rows know better
    assert "other flags" in capsys.readouterr().err


MANY = [line(f"{number:03}", prompt="a", user="x" * 1000) for number in range(100)]


@pytest.mark.parametrize(
    "changed",
    [
        pytest.param([], id="emptied"),
        pytest.param(MANY[::-1], id="reordered"),
        pytest.param([*MANY, line("new")], id="longer"),
        pytest.param([line("new"), *MANY[1:]], id="shifted"),
        pytest.param([MANY[0].replace("xx", "yy"), *MANY[1:]], id="where it was read already"),
    ],
)
def test_an_input_that_changes_during_the_run_is_an_error(batch, monkeypatch, capsys, changed):
    async def reply(service, path, body):
        if len(batch.rows()) == 3:
            batch.input.write_text("".join(f"{text}\n" for text in changed))
        return {"number": len(batch.rows())}

    monkeypatch.setattr(Service, "reply", reply)
    assert batch.run(MANY) == 1
    assert "changed during the run" in capsys.readouterr().err
    kept = batch.rows()
    assert len(kept) > 3
    assert batch.run(MANY) == 0
    assert batch.rows()[: len(kept)] == kept
    assert [(row["custom_id"], row["error"]) for row in batch.rows()] == [
        (f"{number:03}", None) for number in range(100)
    ]


def test_a_run_survives_every_kind_of_end(tmp_path):
    """Each run is stopped once it has added rows. No two samples of the one prompt are equal."""
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    request = {"prompt": [5, 6, 7], "max_tokens": 100, "ignore_eos": True, "temperature": 1}
    lines = [line(str(number), return_token_ids=True, **request) for number in range(5000)]
    source.write_text("\n".join(lines))
    target.touch()
    command = [sys.executable, "-m", "ferrule", "run-batch", "-i", source, "-o", target]
    command += ["--model", write_tiny_model(tmp_path), "--served-model-name=m", "--device=cpu"]
    command += ["--load-format=dummy", "--skip-tokenizer-init", "--max-num-seqs=2"]

    def whole_rows():
        return target.read_bytes().split(b"\n")[:-1]

    for victim, ending, status in [
        ("command", signal.SIGINT, 130),
        ("command", signal.SIGKILL, -signal.SIGKILL),
        ("engine", signal.SIGKILL, 1),
        ("command", signal.SIGTERM, 143),
    ]:
        kept = whole_rows()
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for(lambda: len(whole_rows()) > len(kept) + 2, 120)  # noqa: B023
            (engine,) = process.children()
            {"command": process, "engine": engine}[victim].send_signal(ending)
            log = process.communicate()[1]
        assert process.returncode == status, log
        assert status < 0 or "the same command resumes" in log
        assert "Traceback" not in log
        assert set(kept) < set(whole_rows())
        wait_for(lambda: has_ended(engine))  # noqa: B023

    rows = [json.loads(row) for row in whole_rows()]
    assert all(row["error"] is None for row in rows)
    assert len({row["custom_id"] for row in rows}) == len(rows) < len(lines)
    assert len({tuple(choice(row)["token_ids"]) for row in rows}) == len(rows)
