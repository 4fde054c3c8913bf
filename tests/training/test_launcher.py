"""`external_launcher`, under the real torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule import AsyncEngineArgs, AsyncLLMEngine
from tests.support.tiny_models import save_tiny
from tests.training.policies import Policy

LAUNCHED = {"distributed_executor_backend": "external_launcher"}


@pytest.mark.slow
@pytest.mark.parametrize(("num_processes", "size"), [(2, 1), (4, 2)])
def test_every_process_answers_as_an_engine_of_its_own(tmp_path, num_processes, size):
    old = Policy(save_tiny(tmp_path / "old", "qwen2"))
    new = old.trained(tmp_path / "new")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={num_processes}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = ["-m", "tests.training.launched", old.folder, new.folder, str(size)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *program], cwd=Path(__file__).parents[2], env=env, check=True)

    ranks = [json.loads((old.folder / f"{i}.json").read_text()) for i in range(num_processes)]
    for name, policy in {"old": old, "new": new}.items():
        expected = json.loads(json.dumps(policy.answers(tensor_parallel_size=size)))
        assert [each[name] for each in ranks] == [expected] * num_processes
    assert ranks[0]["sampled"] == ranks[size - 1]["sampled"] != ranks[size]["sampled"]


@pytest.mark.parametrize(
    ("rank", "options", "message"),
    [
        ("", {}, "a number in the variable RANK.*torchrun"),
        ("0", {"tensor_parallel_size": 2}, "must divide the launcher's WORLD_SIZE=3"),
        ("0", {"pipeline_parallel_size": 3}, "cannot take this pipeline_parallel_size"),
        ("0", {"data_parallel_size": 3}, "cannot take this data_parallel_size"),
    ],
)
def test_what_a_launcher_cannot_run_is_refused(old, monkeypatch, rank, options, message):
    for name, value in {"RANK": rank, "WORLD_SIZE": "3", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        old.start(**LAUNCHED, **options)


def test_an_async_engine_is_refused(old):
    with pytest.raises(ValueError, match="'external_launcher' is for LLM"):
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(str(old.folder), **LAUNCHED))
