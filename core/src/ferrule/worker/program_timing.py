"""Timing a backend whose compiler makes one program of a whole step."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Backend, Linear, LinearSpec, Setup, StepFunction, Weight

_NUM_RUNS = 3
_MATRIX_SIZE = 4096
_NUM_ROWS = 256  # enough for arithmetic to take longer than reading, on most chips


def seconds(run: Callable[[], object]) -> list[float]:
    """Of a few runs, after one that touches fresh pages."""
    times = []
    for _ in range(1 + _NUM_RUNS):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return times[1:]


def matmul_rates(backend: Backend, setup: Setup, num_bytes: int) -> tuple[float, float]:
    """Bytes and operations a second, in chains of matmuls with `num_bytes` of weights."""
    matrix = (torch.randn(_MATRIX_SIZE, _MATRIX_SIZE) / _MATRIX_SIZE**0.5).to(setup.dtype)
    names = [f"trial.{index}" for index in range(num_bytes // matrix.nbytes)]
    weights = {name: setup.buffers.put(name, matrix.clone()) for name in names}
    spec = LinearSpec(in_features=_MATRIX_SIZE, out_features=_MATRIX_SIZE)
    ops = [backend.lower(Linear(spec, Weight(each)), setup) for each in weights.values()]
    graphs, transfers = backend.graphs(setup), backend.transfers(setup)

    def chain(packed: Tensor) -> dict[str, Tensor]:
        x = packed[:, None].to(setup.dtype).expand(-1, _MATRIX_SIZE)
        for op in ops:
            x = op(x)
        return {"sums": x.float().sum(0)}

    def best(num_rows: int) -> float:
        step = StepFunction(
            function=chain,
            upload_size=num_rows,
            weights=weights,
            state={},
            describe=lambda: "a chain of matmuls",
        )
        upload = partial(transfers.upload, [np.ones(num_rows, np.int32)])
        program = graphs.compile(step, setup.limits.shape(num_rows), upload())
        return min(seconds(lambda: transfers.download([program(upload())["sums"]])()))

    num_operations = 2 * _NUM_ROWS * len(ops) * matrix.numel()
    return len(ops) * matrix.nbytes / best(1), num_operations / best(_NUM_ROWS)
