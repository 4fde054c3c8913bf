import json
import re
from dataclasses import replace

import pytest

from benchmarks.made_up import write_tokenizer
from benchmarks.serving import ROUTES
from ferrule.cli import main
from ferrule.cli.bench.workloads import TOKEN_IDS, WORKLOADS
from tests.support.server import serve, wait_for
from tests.support.text import write_tiny_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, size = write_tiny_model(tmp_path_factory.mktemp("words")), TOKEN_IDS.stop + 256
    write_tokenizer(folder, size)
    sizes = json.dumps({"vocab_size": size, "max_position_embeddings": 2048})
    flags = ["--load-format=dummy", "--hf-overrides", sizes, "--api-key=sesame"]
    with serve(folder, *flags, key="sesame") as server:
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_the_server_did_the_work_that_the_client_reports(server, route, tmp_path):
    """256 long prompts arrive at once, which is more than the engine's socket holds."""

    def served():
        return [server.metric(f"vllm:{kind}_tokens_total") for kind in ("prompt", "generation")]

    count, before = 256 if route == "/v1/completions" else 8, served()
    command = ["bench", "serve", "--base-url", server.url, "--warm-up=none", "--repeats=1"]
    command += ["--output-len=4", "--timeout=60", f"--json={tmp_path / 'out.json'}"]
    command += ["--endpoint", route, f"--num-prompts={count}"]
    assert main([*command, "--api-key=wrong"]) == 1
    assert main([*command, "--api-key=sesame"]) == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    (run,) = result["runs"]
    jobs = replace(WORKLOADS["mixed"], max_tokens=4, num_prompts=count).jobs(0)
    expected = [sum(len(job.prompt_ids) for job in jobs), count * 4]
    assert [now - then for now, then in zip(served(), before, strict=True)] == expected
    assert [run["prompt_tokens"], run["output_tokens"]] == expected


def test_the_log_tells_of_the_start_from_its_beginning_to_its_end(server):
    steps = "Ferrule .*Starting an engine.*Loading .*engine started in (.*?) s.*Ready in (.*?) s"
    engine_seconds, seconds = wait_for(lambda: re.search(steps, server.log(), re.DOTALL)).groups()
    assert 0 < float(engine_seconds) < float(seconds)
