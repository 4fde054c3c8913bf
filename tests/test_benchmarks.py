"""The benchmarks that need no model still run. They stand on private modules, which change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import against
from benchmarks.gpu.limits import Limits
from ferrule.cli.bench.shapes import write_shape
from ferrule.cli.bench.workloads import WORKLOADS

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize(
    ("command", "last_row"),
    [
        ("api_overhead.py", "cpu_batch32"),
        pytest.param("front_end.py --requests 256 --step-ms 0", "text", marks=pytest.mark.slow),
        pytest.param("long_session.py --turns 2", "/v1/messages", marks=pytest.mark.slow),
        pytest.param(
            "cpu/matmuls.py --shapes 64x256 --rows 1 --megabytes 1",
            "64x256",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "host_cache.py --tokens 256 --repeats 1 --model EleutherAI/pythia-14m",
            "restored",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "embeddings.py --texts 8 --tokens 20 --contenders ferrule ferrule-http",
            "ferrule-http",
            marks=pytest.mark.slow,
        ),
        pytest.param("weight_update.py --repeats 1", "wake", marks=pytest.mark.slow),
        pytest.param("speculation.py --tasks chat --repeats 1", "chat", marks=pytest.mark.slow),
        pytest.param(
            "speculation.py --acceptance --tasks edit --repeats 1", "edit", marks=pytest.mark.slow
        ),
        pytest.param(
            "speculation.py --verify --streams 2 --context 16 --tokens 16",
            "2",
            marks=pytest.mark.slow,
        ),
        pytest.param("host_time.py --streams 2 --step-ms 0", "schema", marks=pytest.mark.slow),
        pytest.param("dispatch.py 1", "1", marks=pytest.mark.slow),
    ],
)
def test_a_benchmark_prints_its_table(command, last_row):
    script, *flags = command.split()
    words = [sys.executable, BENCHMARKS / script, *flags]
    env = os.environ | {"PYTHONPATH": str(BENCHMARKS.parent)}
    done = subprocess.run(words, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].split()[0] == last_row


def test_the_gpu_benchmarks_find_what_they_import_and_patch():
    pytest.importorskip("triton")
    program = (
        "import compare, features, fp8_loss, load, quantised, tune\n"
        "compare.ExpertTally(), compare.StepClock(), load.LLAMA_8B._shapes()\n"
        "for sweep in tune.SWEEPS.values():\n"
        "    calls, launch = next(sweep('meta'))[1], mock.Mock(chip=tune.CHIP)\n"
        "    calls[0](launch)\n"
        "    launch.assert_called()"
    )
    words = [sys.executable, "-c", f"from unittest import mock\n{program}"]
    env = os.environ | {"PYTHONPATH": str(BENCHMARKS / "gpu")}
    subprocess.run(words, cwd=BENCHMARKS.parent, env=env, check=True)


@pytest.mark.parametrize(("shape", "most"), [("qwen3.5-9b", 198), ("qwen3-30b-a3b", 516)])
def test_one_streams_limit_is_a_little_under_that_of_the_active_weights(tmp_path, shape, most):
    pytest.importorskip("triton")
    limit = Limits(**write_shape(shape, tmp_path)).tokens_per_second(WORKLOADS["single"])
    assert 0.98 * most < limit < most


def test_a_figure_that_falls_short_is_measured_again_in_the_other_order(tmp_path, monkeypatch):
    runs, speeds = [], iter([100, 90, 99, 95, 94, 96])

    def measure(checkout, shape, figures, options):
        runs.append((options.get("model_impl", checkout == against.HERE), *figures))
        return dict.fromkeys(figures, 100) | {"single": next(speeds)}, {}

    monkeypatch.setattr(against, "measure", measure)
    comparison = against.Comparison(tmp_path, {}, tmp_path / "report.json")
    for name in ("1b", "transformers"):
        comparison.compare(against.PARTS[name]._replace(figures=("single", "mixed")), 2)
    assert runs == [
        (False, "single", "mixed"),
        (True, "single", "mixed"),
        (True, "single"),
        (False, "single"),
        ("transformers", "single", "mixed"),
        ("transformers", "single"),
    ]
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert [row["values"] for row in rows] == [[100, 99], [100, 100], [99, 96], [100, 100]]
    assert all(row["is_met"] for row in rows)
