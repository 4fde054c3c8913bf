"""Every test that uses the GPU, side by side on one card, and a real model as users run it.

    python -m tests.gpu_suite [--model FOLDER] [--device NAME] [pytest's arguments]

It needs pytest, pytest-xdist and pytest-timeout. `--device cpu` tries it out with no GPU.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
MAX_PROCESSES = 16  # each has a CUDA context, and the largest tests take a few GiB more


def files():
    """Only those with such tests, as every process imports them all. The longest come first."""
    first = [TESTS / "cuda/test_real_model.py", TESTS / "cuda/test_real_sizes.py"]
    marked = (
        path
        for path in sorted(TESTS.rglob("test_*.py"))
        if path.parent.name == "triton"
        or re.search(r"mark\.(gpu|devices|on_device)", path.read_text())
    )
    return list(dict.fromkeys((*first, *marked)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", type=Path, help="default: SmolLM2-135M-Instruct, from the hub")
    args, others = parser.parse_known_args()
    pytest = [sys.executable, "-m", "pytest", f"--device={args.device}", "--timeout=300", "-rfEs"]
    pytest += ["--continue-on-collection-errors", "--measured"]
    pytest += [f"--model={args.model.resolve()}"] if args.model else []
    num_processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    alone = [path for path in files() if "mark.whole_gpu" in path.read_text()]
    statuses = {
        subprocess.call([*pytest, *words, *others], cwd=TESTS.parent)
        for words in (
            [*files(), "-m", "on_device and not whole_gpu", f"-n={num_processes}"],
            [*alone, "-m", "whole_gpu"],
        )
    }
    nothing_selected = 5  # as `-k` may leave one of the two
    return int(statuses - {nothing_selected} != {0})


if __name__ == "__main__":
    sys.exit(main())
