"""The speed of the CPU backend's matmuls alone, for tuning their kernels.

Usage: python benchmarks/cpu/matmuls.py [--formats q4_k bf16] [--rows 1 32] [--shapes 8192x2048]

A run is one native call over enough copies of a matrix to outgrow the caches, as in a model, and
a figure is the best run. FERRULE_CPU_THREADS and FERRULE_CPU_ISA apply.
"""

import argparse
import time

import numpy as np
import torch

from ferrule.backend import BLOCK_FORMATS
from ferrule.cli.table import format_table
from ferrule_cpu import _native, host

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
MAX_RUN_OPERATIONS = 4e10


def copies(machine: _native.Machine, name: str, shape: list[int], total_bytes: float):
    """The matrices, and the bytes of each. Their values do not affect the time."""
    out_features, in_features = shape
    if name in DTYPES:
        data, blocks = torch.ones(shape, dtype=DTYPES[name]), None
    else:
        num_values, num_bytes = BLOCK_FORMATS[name]
        row_bytes, blocks = in_features // num_values * num_bytes, _native.BlockFormat[name]
        data = torch.full((out_features, row_bytes), 0x21, dtype=torch.uint8)
    count = max(int(total_bytes / data.nbytes), 1)
    return [_native.Matrix(machine, data, False, blocks) for _ in range(count)], data.nbytes


def seconds_each(machine, matrices, shape: list[int], num_rows: int, num_runs: int) -> float:
    out_features, in_features = shape
    count = max(int(MAX_RUN_OPERATIONS / (2 * num_rows * out_features * in_features)), 1)
    program = _native.Program(machine, 1, 1)
    for matrix in matrices[:count]:
        program.matmul([matrix], source=0, target=1)
    x = np.random.default_rng(0).standard_normal((num_rows, in_features), np.float32)
    output, times = np.zeros((num_rows, out_features), np.float32), []
    for _ in range(num_runs):
        began = time.perf_counter()
        program.run([x, output], num_rows, linger=True)
        times.append(time.perf_counter() - began)
    return min(times) / len(matrices[:count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--formats", nargs="+", choices=[*DTYPES, *BLOCK_FORMATS], default=["bf16", *BLOCK_FORMATS])
    add("--shapes", nargs="+", default=["3072x576", "2048x8192"], help="outputs by inputs")
    add("--rows", nargs="+", type=int, default=[1, 2, 4, 32, 512])
    add("--runs", type=int, default=5)
    add("--megabytes", type=float, default=256, help="of weights to pass over")
    args = parser.parse_args()

    table = []
    for text in args.shapes:
        shape = [int(size) for size in text.split("x")]
        for name in args.formats:
            if name in BLOCK_FORMATS and shape[1] % BLOCK_FORMATS[name].num_values:
                continue
            machine = _native.Machine(host.instruction_set(), host.num_threads())
            matrices, num_bytes = copies(machine, name, shape, args.megabytes * 1e6)
            table.append([text, name])
            for num_rows in args.rows:
                nanoseconds = 1e9 * seconds_each(machine, matrices, shape, num_rows, args.runs)
                operations = 2 * num_rows * shape[0] * shape[1]
                table[-1].append(f"{operations / nanoseconds:.0f} ({num_bytes / nanoseconds:.1f})")
            machine.close()
    print(f"{host.cpu_name()}, {host.num_threads()} threads, {host.instruction_set()} kernels")
    print("Gop/s (GB/s of weights), by the number of rows\n")
    print(format_table(["Shape", "Format", *map(str, args.rows)], table, str.rjust))


if __name__ == "__main__":
    main()
