"""`python -m ferrule.entrypoints.openai.run_batch`: as in vLLM, `ferrule run-batch`."""

import sys

from ferrule.cli import main

if __name__ == "__main__":
    sys.exit(main(["run-batch", *sys.argv[1:]]))
