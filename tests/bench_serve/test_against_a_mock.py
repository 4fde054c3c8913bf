"""The client against a scripted server, whose every byte is known."""

import itertools
import json
import math
import socket
import statistics
import threading

import numpy as np
import pytest

from ferrule.cli import main
from ferrule.cli.bench.serving_report import summarise
from ferrule.cli.bench.stream import Stream
from ferrule.cli.bench.traffic import Run, Visit, arrival_seconds
from ferrule.cli.bench.workloads import WORKLOADS
from tests.support.scripted_server import event, scripted_server

QUICK = ["--warm-up=none", "--repeats=1", "--num-prompts=4", "--input-len=5", "--output-len=6"]


def text(words, index=0, finish_reason=None):
    return event(choices=[{"index": index, "text": words, "finish_reason": finish_reason}])


def usage(num_prompt_tokens, num_output_tokens):
    counts = {"prompt_tokens": num_prompt_tokens, "completion_tokens": num_output_tokens}
    return event(choices=[], usage=counts) + b"data: [DONE]\n\n"


def in_two_chunks(body):
    """However many tokens were asked for."""
    samples = [text("a", i) + text("b", i, "length") for i in range(body["n"])]
    return 200, b"".join(samples) + usage(len(body["prompt"]), body["n"] * body["max_tokens"])


@pytest.fixture
def mock():
    with scripted_server(in_two_chunks) as server:
        yield server


@pytest.fixture
def bench(mock, tmp_path):
    def run(*flags, status=0):
        path = tmp_path / "out.json"
        assert main(["bench", "serve", "--base_url", mock.url, f"--json={path}", *flags]) == status
        (result,) = json.loads(path.read_text())["results"]
        return result

    return run


def test_it_sends_the_offline_work_and_counts_tokens_from_usage(mock, bench, capsys):
    result = bench("--repeats=2")
    mixed = WORKLOADS["mixed"]
    offline = mixed.jobs(0)
    warm_up, first, second = mock.bodies[:32], mock.bodies[32:288], mock.bodies[288:]
    assert {(len(b["prompt"]), b["max_tokens"], b["top_p"]) for b in warm_up} == {(512, 256, 0.95)}
    for bodies in (first, second):
        sizes = sorted((len(body["prompt"]), body["max_tokens"]) for body in bodies)
        assert sizes == sorted((len(job.prompt_ids), job.max_tokens) for job in offline)
    assert all(body["ignore_eos"] and body["model"] == "first" for body in mock.bodies)

    assert [run["tokens"] for run in result["runs"]] == [mixed.num_counted(offline)] * 2
    assert (result["chunks"], result["failed"], result["wrong_length"]) == (2 * 2 * 256, 0, 0)
    rate = statistics.median(run["tokens"] / run["seconds"] for run in result["runs"])
    assert f"{rate:,.1f}" in capsys.readouterr().out


def test_no_run_repeats_a_prompt_that_the_server_may_have_cached(mock, bench):
    for _ in range(2):
        bench(*QUICK, "--repeats=2")
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == 2 * 2 * 4


@pytest.mark.parametrize(("name", "num_tokens"), [("cpu_prefill", 512), ("best_of", 512 * 128)])
def test_a_workload_counts_what_it_counts_offline(bench, name, num_tokens):
    (run,) = bench("--warm-up=none", "--repeats=1", "--workload", name)["runs"]
    assert run["tokens"] == num_tokens


@pytest.mark.parametrize("suffix", ["/proxy", "/proxy/v1/", "/proxy/v1/completions"])
def test_the_url_the_key_and_extra_fields_reach_the_server(mock, bench, suffix):
    extra = '--extra-body={"top_k": 5, "ignore_eos": null}'
    bench(*QUICK, "--base-url", mock.url + suffix, "--api-key=sesame", extra)
    assert mock.seen == {(f"/proxy/v1/{p}", "Bearer sesame") for p in ("models", "completions")}
    assert all(body["top_k"] == 5 and "ignore_eos" not in body for body in mock.bodies)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [(5, 6)] * 4),
        (["--num-warmups=9"], [(5, 6)] * 9),
        (["--num-warmups=0"], []),
        (["--warm-up=cpu_single"], [(128, 128)]),
    ],
)
def test_the_warm_up_is_no_larger_than_the_run_unless_asked_for(mock, bench, flags, expected):
    bench(*QUICK[1:], *flags)
    assert [(len(body["prompt"]), body["max_tokens"]) for body in mock.bodies[:-4]] == expected


def test_a_line_of_vllms_runs_as_it_is(mock, tmp_path, caplog):
    line = f"""bench serve --backend vllm --host 127.0.0.1 --port {mock.server_port} --model a/b
    --served-model-name m --dataset-name random --random-input 20 --random-output-len 10
    --random-range-ratio 0.5 --random-prefix-len 7 --num-prompt 200 --request-rate 1e5 --ignore-eos
    --burstiness 0.5 --temperature 0 --top-k 3 --trust-remote-code --num-warmups 0 --save-result
    --result-dir {tmp_path / "new"} --result-filename r.json"""
    assert main(line.split()) == 0
    assert "trust_remote_code is not needed" in caplog.text
    (result,) = json.loads((tmp_path / "new/r.json").read_text())["results"]
    assert result["requests"] == len(mock.bodies) == 200
    assert {len(body["prompt"]) - 7 for body in mock.bodies} == set(range(10, 31))
    assert {body["max_tokens"] for body in mock.bodies} == set(range(5, 16))
    shared = {(b["model"], b["temperature"], b["top_k"], *b["prompt"][:7]) for b in mock.bodies}
    assert [each[:3] for each in shared] == [("m", 0, 3)]


@pytest.mark.parametrize("burstiness", [0.25, 4])
def test_burstiness_changes_the_gaps_spread_and_not_their_mean(burstiness):
    gaps = [b - a for a, b in itertools.pairwise(arrival_seconds(200_000, 50, 1, burstiness))]
    assert np.mean(gaps) == pytest.approx(1 / 50, rel=0.04)
    assert np.std(gaps) == pytest.approx(burstiness**-0.5 / 50, rel=0.04)


def test_the_cap_is_reached_and_never_passed(mock, bench):
    three_at_once, seats = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def script(body):
        if not seats.acquire(blocking=False):
            return 429, b"a fourth"
        three_at_once.wait()
        seats.release()
        return in_two_chunks(body)

    mock.script = script
    assert bench(*QUICK, "--num-prompts=30", "--max-concurrency=3")["errors"] == {}


def test_arrivals_are_a_poisson_process(bench):
    gaps = [b - a for a, b in itertools.pairwise(arrival_seconds(20_000, 50, seed=1))]
    for multiple in (0.5, 1, 3):
        share_longer = sum(gap > multiple / 50 for gap in gaps) / len(gaps)
        assert share_longer == pytest.approx(math.exp(-multiple), abs=0.01)
    assert arrival_seconds(3, math.inf, seed=1) == [0, 0, 0]
    (run,) = bench(*QUICK, "--request-rate=20", "--seed=1")["runs"]
    assert run["seconds"] > arrival_seconds(4, 20, seed=1)[-1] - 0.005 > 0.1


@pytest.mark.parametrize(
    ("status", "data", "error"),
    [
        (429, b'{"error": {"message": "queue\\u001b full"}}', "HTTP 429: queue? full"),
        (502, b"<html>\n bad gateway", "HTTP 502: <html> bad gateway"),
        (200, text("a") + event(error={"message": "it died"}), "error in the stream: it died"),
        (200, text("a", 0, "abort") + usage(5, 1), "finish_reason 'abort'"),
        (200, text("a"), "ended before"),
        (200, text("a", 0, "length"), "no usage"),
        (200, b"data: {\n\n", "malformed"),
        (200, b'{"choices": [{"text": "a"}]}', "not a stream"),
        (None, b"", "closed before any reply"),
        (None, b"220 hello\r\n", "not HTTP"),
    ],
)
def test_a_failure_is_shown_and_its_tokens_do_not_count(mock, bench, capsys, status, data, error):
    turns = itertools.count()
    mock.script = lambda body: (status, data) if next(turns) == 2 else in_two_chunks(body)
    result = bench(*QUICK, status=1)
    assert (result["requests"], result["failed"], result["output_tokens"]) == (4, 1, 3 * 6)
    shown = capsys.readouterr().out
    assert "1 of 4 requests FAILED" in shown
    assert error in shown


def test_a_silent_server_fails_the_request(mock, bench):
    over = threading.Event()
    mock.script = lambda body: (over.wait(), (None, b""))[1]
    try:
        result = bench(*QUICK, "--model=m", "--timeout=0.2", status=1)
    finally:
        over.set()
    assert result["failed"] == 4
    assert any("nothing arrived for 0.2 s" in error for error in result["errors"])


def test_replies_that_stop_early_are_pointed_out(mock, bench, capsys):
    mock.script = lambda body: (200, text("a", 0, "stop") + usage(5, 1))
    result = bench(*QUICK)
    assert (result["wrong_length"], result["output_tokens"]) == (4, 4)
    assert "ignore_eos" in capsys.readouterr().out


def test_latencies_follow_their_definitions_wherever_the_bytes_are_cut():
    arrivals = [
        (11.0, b": a comment\n\n" + text("天")),
        (11.5, text("b", 1)),
        (13.0, text("three more tokens")),
        (15.5, text("c", 1, "length")),
        (16.0, text("", 0, "length") + usage(5, 6)),
    ]
    stream = Stream(num_samples=2)
    for now, data in arrivals:
        for byte in data:
            stream.read(bytes([byte]), now)
    stream.check_whole()
    visit = Visit(stream, num_wanted_tokens=6, due_at=9.75, sent_at=10.0, ended_at=16.0)
    result = summarise(WORKLOADS["mixed"], [Run([visit], seconds=12.0, client_cpu_seconds=1.0)])
    latencies = result["latency_seconds"]
    assert {name: spread["p50"] for name, spread in latencies.items()} == {
        "first_token": 1.0,
        "gap": 3.0,
        "per_output_token": (2.0 + 4.0) / 4,
        "end_to_end": 6.0,
        "wait_to_send": 0.25,
    }
    assert (latencies["gap"]["p90"], latencies["gap"]["max"]) == pytest.approx((3.8, 4.0))
    assert result["tokens_per_second"] == 0.5


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ([], "no connection"),
        (["--model=m"], "32 of 32 requests of the warm-up"),
        (["--request-rate=0"], "above 0"),
        (["--request-rate=nan"], "above 0"),
        (["--max-concurrency=0"], "at least 1"),
        (["--extra-body=[1]"], "a JSON object"),
        (["--api-key=a\r\nX: y"], "printable"),
        (["--base-url=nonsense"], "a URL such as"),
        (["--dataset-name=sharegpt"], "invalid choice"),
        (["--goodput=ttft:100"], "does not support"),
        (["--random-range-ratio=1"], "from 0 to 0.999"),
        (["--shape=llama-3.2-1b"], "unknown flag"),
    ],
)
def test_a_users_error_is_one_line(flags, error, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(SystemExit) as caught:
            raise SystemExit(main(["bench", "serve", "--base-url", url, *flags]))
    out, err = capsys.readouterr()
    assert caught.value.code in (1, 2)
    assert out == ""
    assert error in err.splitlines()[-1]
