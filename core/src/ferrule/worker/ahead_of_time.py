"""Compiling a model's programs with no chip: a start-up whose buffers have no data."""

import pkgutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ferrule._progress import Progress
from ferrule.backend import (
    Backend,
    BackendRecord,
    Buckets,
    Graph,
    Handles,
    Memory,
    Opaque,
    Options,
    Setup,
    StepFunction,
    Unavailable,
    make_handle,
)
from ferrule.backend.layout import Ints
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family
from ferrule.models.pooling.family import Pooled

from .discovery import find_record
from .planning import planned_family
from .pooling import load_pooled, resolve_pooled
from .pooling_programs import PoolingPrograms
from .program_file import Manifest, cache_arguments, compiler_of, settings_of, write_programs
from .protocol import WorkerConfig
from .resolve import resolve
from .start_up import load_lowered, new_runner
from .warm_up import missing_longest, planned_buckets, size_cache


@torch.no_grad()
def compile_to_file(config: WorkerConfig, model: ModelConfig, path: Path) -> tuple[Manifest, int]:
    """What was written, and the number of programs."""
    record = find_record(config.device)
    with closing(_create(record, config.options)) as backend:
        family: Family
        if config.pooling:
            family, resolved = resolve_pooled(config, record.name, backend)
        else:
            family = planned_family(config, model, sys.maxsize)
            resolved = resolve(config, family, record.name, backend)
        setup = replace(resolved.setup, buffers=_NoData())
        compiler = compiler_of(backend, record.name, setup)
        if isinstance(family, Pooled):
            steps, num_blocks, num_slots = _pooling_steps(config, family, backend, setup), 0, 0
        else:
            steps, num_blocks, num_slots = _generating_steps(config, family, backend, setup)
        manifest = Manifest(
            model=model.name,
            settings=settings_of(record.name, compiler, resolved),
            cache_arguments=cache_arguments(config),
            num_blocks=num_blocks,
            num_state_slots=num_slots,
        )
        steps = list({step.key: step for step in steps}.values())  # buckets may share a replay
        shown = Progress(steps, "Compiling", unit="program", disable=not config.show_progress)
        write_programs(path, manifest, ((step.key, compiler.build(step)) for step in shown))
        return manifest, len(steps)


def _generating_steps(
    config: WorkerConfig, family: Family, backend: Backend, setup: Setup
) -> tuple[list[StepFunction], int, int]:
    """With the numbers of cache blocks and of state slots that they are for."""
    if not any(cache_arguments(config).values()):
        raise ValueError(
            "the KV cache's size is part of each program, and there is no chip to ask; pass "
            "--kv-cache-memory-bytes or --num-gpu-blocks-override (see `ferrule plan`)"
        )
    runner = new_runner(backend, setup, load_lowered(config, family, backend, setup, None))
    _check_has_a_key(config, runner.model.graph)
    num_blocks, num_slots, buckets, _ = size_cache(
        runner, _Boundless(setup), planned_buckets(runner), config
    )
    num_slots = num_slots if family.outline.states else 0
    runner.allocate_cache(num_blocks, num_slots)
    shapes = Buckets([*buckets.shapes, *missing_longest(buckets, setup.limits)]).shapes
    return [step for x in shapes for step in runner.step_functions(x)], num_blocks, num_slots


def _pooling_steps(
    config: WorkerConfig, family: Pooled, backend: Backend, setup: Setup
) -> list[StepFunction]:
    graph = load_pooled(config, family, backend, setup).graph
    _check_has_a_key(config, graph)
    programs = PoolingPrograms(backend, setup, graph)
    return list(map(programs.step_function, programs.buckets.shapes))


def _check_has_a_key(config: WorkerConfig, graph: Graph) -> None:
    if any(work.kind == Opaque.__name__ for node in graph.nodes for work in node.work):
        raise ValueError(
            f"{config.source.name!r} runs code of transformers, which no key can describe "
            "(`ferrule explain` shows it); start the engine with no file of programs"
        )


def _create(record: BackendRecord, options: Options) -> Backend:
    try:
        return pkgutil.resolve_name(record.factory)(options)
    except (ImportError, Unavailable) as error:
        raise RuntimeError(
            f"cannot compile for {record.name} here: {error}; name a device that builds its "
            "programs with no chip, such as onnx or jax, and install its runtime"
        ) from error


class _NoData(Handles):
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return make_handle(None, shape, dtype)

    def put(self, name: str, tensor: Tensor) -> Tensor:
        return self.zeros(tuple(tensor.shape), tensor.dtype)

    def write(self, buffer: Tensor, rows: Ints, values: Tensor) -> None:
        pass


class _Boundless(Memory):
    def free_bytes(self) -> int:
        return sys.maxsize
