"""Timing a graph's kernels, and measuring the device that bounds them.

The chip's caches are emptied before each run. Otherwise a small model, or one layer's weights,
would be read faster than the memory can give them.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import (
    WEIGHT_FORMATS,
    Batch,
    Graph,
    Linear,
    LinearSpec,
    Node,
    Value,
    Weight,
)
from ferrule.backend.buffers import HOST
from ferrule.backend.formats.weight import empty_weight, rounded_weight
from ferrule.backend.graph.lowering import lower_graph
from ferrule.backend.layout import chunk_layout, own_state_slots
from ferrule.models.family import Family

from . import program_timing
from .costs import Cost, StepSize, cost_of
from .discovery import create_backend
from .planning import NoCollectives
from .protocol import Step, WorkerConfig
from .resolve import resolve
from .runner import Runner
from .start_up import load_lowered
from .units import format_bytes
from .worker import limit_threads

_NUM_RUNS = 3
_SWEEP_BYTES = 2**30  # far more than a chip's caches hold
_MATRIX_SIZE = 4096


class Limits(NamedTuple):
    """The best that PyTorch or any of the backend's kernels reached on this device.

    Attributes:
        operations_per_second: By the format of the weights.
    """

    bytes_per_second: float
    operations_per_second: dict[str, float]

    def seconds(self, cost: Cost, formats: tuple[str, ...]) -> tuple[float, float]:
        """The least time for reading, and for arithmetic."""
        rate = max(self.operations_per_second[format] for format in formats or ["dense"])
        return cost.num_bytes / self.bytes_per_second, cost.num_operations / rate


class Profiler:
    """One rank on the real device, by itself: its collectives send nothing."""

    def __init__(self, config: WorkerConfig, family: Family) -> None:
        self._config, self._family = config, family
        limit_threads(1)
        self._name, self._backend = create_backend(config.device, config.options)

    def load(self, weight_bytes: int, largest: StepSize) -> Runner:
        config, backend = self._config, self._backend
        self._setup = setup = resolve(config, self._family, self._name, backend).setup
        self._check_room(weight_bytes)
        collectives = NoCollectives(setup)
        model = load_lowered(config, self._family, backend, setup, collectives)
        self._runner = runner = Runner(backend, setup, model, collectives)
        num_blocks = largest.num_seqs * self._num_blocks(largest)
        state_bytes = largest.num_seqs * runner.bytes_per_state_slot
        self._check_room(num_blocks * runner.bytes_per_block + state_bytes)
        runner.allocate_cache(num_blocks, largest.num_seqs)
        if self.times_programs:
            return runner
        # Pages that were never written would all be one page, which a cache soon holds.
        for cache in self._batch(largest).caches:
            cache.zero_()
        if model.adapters:
            model.adapters.write(0, True, [])
        self._ballast = torch.ones(_SWEEP_BYTES // 4, device=setup.device)
        return runner

    @property
    def times_programs(self) -> bool:
        """Away from the host, only a graph that says how can time its nodes one by one."""
        return (
            self._setup.device != HOST and type(self._runner.model.graph).profile is Graph.profile
        )

    def seconds(self, size: StepSize) -> list[float]:
        """Each node's median, or with `times_programs` the whole step's."""
        if self.times_programs:
            return [self._program_seconds(size)]
        run = partial(self._runner.model.graph.profile, self._batch(size))
        return np.median(self._cold_runs(run), axis=0).tolist()

    def limits(self, seconds: Mapping[StepSize, Sequence[float]]) -> Limits:
        """`seconds` are the model's own, whose kernels may compute faster than any trial."""
        nodes, setup = self._runner.model.graph.nodes, self._setup
        formats = {
            "dense",
            *(each for node in nodes for work in node.work for each in work.formats),
        }
        if self.times_programs:
            bandwidth, rate = program_timing.matmul_rates(self._backend, setup, _SWEEP_BYTES)
            return Limits(bandwidth, dict.fromkeys(sorted(formats), rate))
        prefill = max(seconds, key=attrgetter("query_len"))
        x = torch.randn(prefill.query_len, _MATRIX_SIZE, dtype=setup.dtype, device=setup.device)
        num_operations = 2 * x.numel() * _MATRIX_SIZE
        # A processor may have no 16-bit arithmetic, and PyTorch is then far too slow to time.
        plain = torch.float32 if x.device == HOST else x.dtype
        rows, matrix = x.to(plain), self._matrix("dense").data.to(plain)
        rates = dict.fromkeys(
            sorted(formats), num_operations / self._in_pytorch(lambda: rows @ matrix.T)
        )
        bandwidth = _SWEEP_BYTES / self._in_pytorch(self._ballast.sum)
        for format in rates:
            weight = self._matrix(format)
            num_bytes, matmul = weight.nbytes, self._matmul(weight)
            bandwidth = max(bandwidth, num_bytes / matmul(StepSize(1, 1, 1), x[:1]))
            rates[format] = max(rates[format], num_operations / matmul(prefill, x))
        for size, times in seconds.items():
            for node, took in zip(nodes, times, strict=True):
                for work in node.work:
                    done = cost_of(work, node, size, self._runner.attention).num_operations
                    for format in work.formats or ["dense"]:
                        rates[format] = max(rates[format], done / took if took else 0)
        return Limits(bandwidth, rates)

    def close(self) -> None:
        self._backend.close()

    def _check_room(self, num_bytes: int) -> None:
        if (free := self._backend.memory(self._setup).free_bytes()) < num_bytes + _SWEEP_BYTES:
            raise ValueError(
                f"a profile needs {format_bytes(num_bytes + _SWEEP_BYTES)} more on {self._name}, "
                f"and {format_bytes(free)} is free; lower --batch-size or --context-len, or keep a "
                """few layers with --load-format dummy --hf-overrides '{"num_hidden_layers": 4}'"""
            )

    def _num_blocks(self, size: StepSize) -> int:
        return -(-size.context_len // self._setup.block_size)

    def _program_seconds(self, size: StepSize) -> float:
        step = self._step(size)
        if not (bucket := self._runner.graphs.buckets().bucket(step.layout.bucket)):
            raise ValueError(
                f"{self._name} has no bucket for {step.layout.bucket}; "
                "lower --batch-size or --context-len"
            )
        self._runner.dummy_run(bucket, compile=True)
        step = replace(step, layout=replace(step.layout, bucket=bucket))
        return float(np.median(program_timing.seconds(lambda: self._runner.execute(step)())))

    def _batch(self, size: StepSize) -> Batch:
        return self._runner.batch_of(self._step(size))

    def _step(self, size: StepSize) -> Step:
        setup, (num_seqs, query_len, context_len) = self._setup, size
        shape = len(setup.cache_groups), num_seqs, self._num_blocks(size)
        tables = 1 + np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        bucket = setup.limits.shape(num_seqs * query_len, num_seqs, query_len, shape[2])
        stops, none = np.full(num_seqs, context_len, np.int32), np.empty(0, np.int32)
        layout = chunk_layout(bucket, setup.block_size, stops - query_len, stops, tables)
        token_ids = np.random.default_rng(0).integers(setup.vocab_size, size=bucket.num_tokens)
        return Step(
            layout=layout,
            token_ids=token_ids.astype(np.int32),
            logit_indices=layout.query_starts[1:] - 1,
            adapter_slots=np.zeros_like(layout.positions),
            state_slots=own_state_slots(layout, 1 + np.arange(num_seqs, dtype=np.int32)),
            num_logprobs=none,
            sample_rows=none,
            targets=none,
        )

    def _matrix(self, format: str) -> Weight:
        setup, shape = self._setup, (_MATRIX_SIZE, _MATRIX_SIZE)
        if format not in WEIGHT_FORMATS:
            return rounded_weight(
                torch.randn(shape, dtype=setup.dtype, device=setup.device), format
            )
        weight = empty_weight(format, *shape, setup.dtype, setup.device)
        weight.data.fill_(0x21)
        return weight

    def _matmul(self, weight: Weight) -> Callable[[StepSize, Tensor], float]:
        """What times the backend's kernel for that weight, on a step's rows."""
        x, y = Value(_MATRIX_SIZE), Value(_MATRIX_SIZE)
        op = Linear(LinearSpec(in_features=_MATRIX_SIZE, out_features=_MATRIX_SIZE), weight)
        graph = Graph([Node(op, (x,), (y,))], inputs={"embeddings": x}, state={}, outputs={"y": y})
        lowered = lower_graph(graph, lambda part: self._backend.lower(part, self._setup))

        def seconds(size: StepSize, rows: Tensor) -> float:
            batch = replace(self._batch(size), embeddings=rows, caches=[])
            return self._best(partial(lowered.profile, batch))

        return seconds

    def _in_pytorch(self, compute: Callable[[], Tensor]) -> float:
        count = 1 if self._setup.device == HOST else 16  # so that waiting adds little to each

        def run() -> list[float]:
            began = time.perf_counter()
            results = [compute() for _ in range(count)]
            results[-1].flatten()[0].item()  # which waits for the device
            return [(time.perf_counter() - began) / count]

        return self._best(run)

    def _best(self, run: Callable[[], list[float]]) -> float:
        return min(map(sum, self._cold_runs(run)))

    def _cold_runs(self, run: Callable[[], list[float]]) -> list[list[float]]:
        run()  # it builds kernels, and touches fresh pages
        runs = []
        for _ in range(_NUM_RUNS):
            self._ballast.sum().item()
            runs.append(run())
        return runs
