"""A model on a backend with neither the chip nor the weights: its tensors have no data."""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ferrule.backend import (
    Attention,
    Backend,
    BackendRecord,
    Buffers,
    CacheSpec,
    Collectives,
    Graphs,
    Memory,
    Options,
    Sampler,
    Setup,
    Transfers,
    Unavailable,
)
from ferrule.backend.buffers import NO_DATA
from ferrule.backend.layout import Ints
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family
from ferrule.models.model import Model, load_model
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import ShapesOnly, open_checkpoint

from .discovery import find_record
from .protocol import WorkerConfig
from .resolve import resolve


class Planner(Backend):
    """Stands for one rank's backend, by its `BackendRecord.planner`.

    If it has none, its own parts would compute, so portable ones take their place.

    Attributes:
        knows_kernels: Whether `lower` chooses what the real backend would.
        gguf: The model's source, if that is a GGUF file, whose header tells the weights' formats.
    """

    def __init__(self, config: WorkerConfig, family: Family, memory_bytes: int) -> None:
        super().__init__(config.options)
        record, source = find_record(config.device), family.config.choices.source
        self.name, self._family, self.scheme = record.name, family, family.scheme
        self.gguf = source if source and source.gguf else None
        self._backend = backend = _create(record, config.options, memory_bytes)
        self._computer = backend if record.planner else Backend(config.options)
        self.knows_kernels = bool(record.planner) or type(backend).lower is Backend.lower
        self.weight_formats = backend.weight_formats
        self.draft_head_format = backend.draft_head_format
        self.selects_rows_early = self._computer.selects_rows_early
        try:
            resolved = resolve(replace(config, load_format="dummy"), family, self.name, backend)
        except BaseException:
            backend.close()
            raise
        self.setup = replace(resolved.setup, buffers=Buffers(NO_DATA))
        self.max_model_len, self.max_num_seqs = resolved.max_model_len, resolved.max_num_seqs

    def load(self) -> Model:
        files = open_checkpoint(self.gguf, "auto", NO_DATA) if self.gguf else ShapesOnly()
        return load_model(self._family, files, self, self.setup, self.collectives(self.setup))

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        return self._computer.lower(module, setup)

    def attention(self, setup: Setup) -> Attention:
        own = self._backend.attention(setup)
        has_own_plan = self._computer is self._backend and type(own) is not Attention
        return own if has_own_plan else _SizedAttention(own)

    def graphs(self, setup: Setup) -> Graphs:
        return self._backend.graphs(setup)

    def memory(self, setup: Setup) -> Memory:
        return self._backend.memory(setup)

    def sampler(self, setup: Setup) -> Sampler:
        return self._computer.sampler(setup)

    def transfers(self, setup: Setup) -> Transfers:
        return _NoTransfers(setup)

    def collectives(self, setup: Setup) -> Collectives:
        return NoCollectives(setup)

    def close(self) -> None:
        self._backend.close()


class NoCollectives(Collectives):
    """For a rank that runs by itself. Results have the right shapes, and nothing is sent."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def all_reduce(self, x: Tensor) -> Tensor:
        return super().all_reduce(x) if self.setup.options.deterministic else x

    def all_gather(self, x: Tensor) -> Tensor:
        return torch.stack([x] * self.setup.options.placement.tensor_size)


def planned_family(config: WorkerConfig, model: ModelConfig, memory_bytes: int) -> Family:
    """As a worker would take it: a backend without images runs the language model alone."""
    if not (family := find_family(model)).takes_images:
        return family
    with closing(_create(find_record(config.device), config.options, memory_bytes)) as backend:
        return family if "images" in backend.features else find_family(model.without_images())


def _create(record: BackendRecord, options: Options, memory_bytes: int) -> Backend:
    try:
        if record.planner:
            return pkgutil.resolve_name(record.planner)(options, memory_bytes)
        return pkgutil.resolve_name(record.factory)(options)
    except (ImportError, Unavailable) as error:
        way_out = "install that" if record.planner else "ask its makers for a planner"
        raise RuntimeError(f"cannot plan for {record.name} here: {error}; {way_out}") from error


class _SizedAttention(Attention):
    """The default attention, with the real one's cache sizes."""

    def __init__(self, real: Attention) -> None:
        super().__init__(real.setup)
        self._real, self.overlays_caches = real, real.overlays_caches
        self.overlays_states = real.overlays_states

    def bytes_per_block(self, spec: CacheSpec) -> int:
        return self._real.bytes_per_block(spec)

    def _for_each(
        self, attend: Callable[..., Tensor], runs: Sequence[Sequence[Tensor]]
    ) -> list[Tensor]:
        """A long context has hundreds of runs, and memory peaks in one of the last two."""
        if len(runs) <= 3:
            return super()._for_each(attend, runs)
        first = attend(*runs[0])
        skipped = [torch.empty_like(first) for _ in runs[1:-2]]
        return [first, *skipped, *super()._for_each(attend, runs[-2:])]


class _NoTransfers(Transfers):
    def upload(self, arrays: Sequence[Ints]) -> Tensor:
        return torch.empty(sum(array.size for array in arrays), dtype=torch.int32, device=NO_DATA)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        return list
