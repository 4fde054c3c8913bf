"""`python -m ferrule.entrypoints.openai.api_server`: vLLM's other way to say `ferrule serve`."""

import sys

from ferrule.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
