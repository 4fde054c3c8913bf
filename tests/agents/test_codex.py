"""The Codex command line, with no environment, an empty home and only our server to reach."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.scripted import ANSWER

CODEX = os.environ.get("FERRULE_TEST_CODEX")
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CODEX, reason="run it with `nox -s agents`")]


def test_codex_runs_a_command_in_each_of_two_turns(tmp_path):
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this machine gives no network namespace")
    command = [*ISOLATED, sys.executable, "-m", "tests.agents.codex_session", CODEX, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    events = list(map(json.loads, done.stdout.splitlines()))
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    outputs = [item["aggregated_output"] for item in items if item["type"] == "command_execution"]
    assert [output.split()[-1] for output in outputs] == ["42"] * 2, done.stdout + done.stderr
    assert [item["text"] for item in items if item["type"] == "agent_message"] == [ANSWER] * 2
    first, both = (event["usage"] for event in events if event["type"] == "turn.completed")
    later = {key: both[key] - first[key] for key in ("input_tokens", "cached_input_tokens")}
    assert later["cached_input_tokens"] > 0.99 * later["input_tokens"] > 0
    assert " got 4" not in done.stderr
