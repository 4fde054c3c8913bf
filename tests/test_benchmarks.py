"""The benchmarks that need no model still run. They stand on private modules, which change."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize(
    ("command", "last_row"),
    [
        ("api_overhead.py", "cpu_batch32"),
        pytest.param("front_end.py --requests 256 --step-ms 0", "text", marks=pytest.mark.slow),
        pytest.param("long_session.py --turns 2", "/v1/messages", marks=pytest.mark.slow),
        pytest.param("dispatch.py 1", "1", marks=pytest.mark.slow),
    ],
)
def test_a_benchmark_prints_its_table(command, last_row):
    script, *flags = command.split()
    words = [sys.executable, BENCHMARKS / script, *flags]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].split()[0] == last_row
