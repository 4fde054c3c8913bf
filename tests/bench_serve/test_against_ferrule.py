import json
from dataclasses import replace

from ferrule.cli import main
from ferrule.cli.bench.workloads import TOKEN_IDS, WORKLOADS
from tests.support.server import serve
from tests.support.text import write_tiny_model


def test_the_server_did_the_work_that_the_client_reports(tmp_path):
    """256 long prompts arrive at once, which is more than the engine's socket holds."""
    sizes = json.dumps({"vocab_size": TOKEN_IDS.stop, "max_position_embeddings": 2048})
    flags = ["--load-format=dummy", "--skip-tokenizer-init", "--hf-overrides", sizes]
    with serve(write_tiny_model(tmp_path), *flags, "--api-key=sesame", key="sesame") as server:
        command = ["bench", "serve", "--base-url", server.url, "--warm-up=none", "--repeats=1"]
        command += ["--output-len=4", "--timeout=60", f"--json={tmp_path / 'out.json'}"]
        assert main([*command, "--api-key=wrong"]) == 1
        assert main([*command, "--api-key=sesame"]) == 0
        served = [server.metric(f"vllm:{kind}_tokens_total") for kind in ("prompt", "generation")]
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    (run,) = result["runs"]
    jobs = replace(WORKLOADS["mixed"], max_tokens=4).jobs(0)
    num_prompt_tokens = sum(len(job.prompt_ids) for job in jobs)
    assert served == [run["prompt_tokens"], run["output_tokens"]] == [num_prompt_tokens, 256 * 4]
