"""How much sooner a long prefix gives its first token from host memory than computed afresh.

The device's cache holds one such prompt, so each pushes the one before it out.
Usage: python benchmarks/host_cache.py [--shape llama-3.1-8b] [--tokens 32000] [engine flags]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.api.flags import given_options
from ferrule.cli.bench.shapes import SHAPES, write_shape
from ferrule.cli.flags import Parser, add_engine_flags
from ferrule.cli.table import format_table

BLOCK_SIZE = 16
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


def first_token(llm: LLM, token_ids: list[int]) -> tuple[float, int]:
    """The seconds that it takes, and the cached tokens."""
    began = time.perf_counter()
    (output,) = llm.generate({"prompt_token_ids": token_ids}, ONE_TOKEN, use_tqdm=False)
    return time.perf_counter() - began, output.num_cached_tokens


def measure(options: dict[str, Any], num_tokens: int, repeats: int) -> None:
    num_blocks = num_tokens // BLOCK_SIZE + 2
    sizes = {"block_size": BLOCK_SIZE, "num_gpu_blocks_override": num_blocks}
    sizes["max_model_len"] = num_blocks * BLOCK_SIZE
    usual = {"skip_tokenizer_init": True, "kv_offloading_size": 16 * num_tokens / 32_000}
    times: dict[str, list[float]] = {"computed": [], "on the device": [], "restored": []}
    rng = np.random.default_rng(0)
    with LLM(**usual | options | sizes) as llm:
        for _ in range(repeats + 1):
            prompt, other = rng.integers(10, 10_000, (2, num_tokens + 1)).tolist()
            llm.reset_prefix_cache()
            times["computed"].append(first_token(llm, prompt)[0])
            times["on the device"].append(first_token(llm, prompt)[0])
            first_token(llm, other)
            seconds, num_cached = first_token(llm, prompt)
            if num_cached < num_tokens - BLOCK_SIZE:
                sys.exit(f"only {num_cached} tokens came back; raise --kv-offloading-size")
            times["restored"].append(seconds)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    rows = [[k, f"{x * 1000:.1f}", f"{medians['computed'] / x:.1f}"] for k, x in medians.items()]
    print(format_table([f"{num_tokens:,} tokens", "first token, ms", "times sooner"], rows))


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this size")
    parser.add_argument("--tokens", type=int, default=32_000, help="the prefix's length")
    parser.add_argument("--repeats", type=int, default=3, help="after one to warm up")
    add_engine_flags(parser)
    args = parser.parse_args(sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        shape = write_shape(args.shape, Path(folder)) if args.shape else {}
        measure(shape | given_options(args, EngineArgs), args.tokens, args.repeats)


if __name__ == "__main__":
    main()
