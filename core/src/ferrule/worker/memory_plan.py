"""What start-up would arrive at, found by going through it on tensors that have no data."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ferrule.backend import (
    BLOCK_FORMATS,
    Attention,
    Backend,
    BackendRecord,
    Buckets,
    Buffers,
    CacheSpec,
    Collectives,
    Graphs,
    Memory,
    Options,
    Placement,
    Sampler,
    Setup,
    Shape,
    Transfers,
    Unavailable,
)
from ferrule.backend.layout import Ints
from ferrule.backend.memory import Tally
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family
from ferrule.models.model import Model, load_model
from ferrule.models.partition import Partition
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import ShapesOnly, open_checkpoint

from .abridge import without_repeated_layers
from .discovery import find_record
from .protocol import WorkerConfig
from .resolve import resolve
from .runner import Runner
from .warm_up import planned_buckets, size_cache

_NO_DATA = torch.device("meta")


class StepCost(NamedTuple):
    shape: Shape
    is_compiled: bool
    peak_bytes: int
    largest: Tensor
    """The largest temporary, which has no data."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    device: str
    setup: Setup
    max_model_len: int
    max_num_seqs: int
    weight_bytes: int
    state_bytes: int
    """What the sampler and the other parts keep between steps."""
    peak_bytes: int
    reserve_bytes: int
    block_bytes: int
    num_blocks: int
    """0 if there is no room for a cache."""
    steps: list[StepCost]

    @property
    def cache_bytes(self) -> int:
        return (self.num_blocks + 1) * self.block_bytes if self.num_blocks else 0

    @property
    def other_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.peak_bytes + self.reserve_bytes


def forecast(config: WorkerConfig, model: ModelConfig, memory_bytes: int) -> Forecast:
    """Of the rank that has the least room, among those of the sizes in `config`'s placement."""
    config, family = replace(config, load_format="dummy"), find_family(model)
    plans = [
        _forecast(
            replace(config, options=replace(config.options, placement=p)), family, memory_bytes
        )
        for p in _fullest(family, config.options.placement)
    ]
    return min(plans, key=lambda plan: (plan.num_blocks, -plan.other_bytes - plan.cache_bytes))


def _fullest(family: Family, sizes: Placement) -> list[Placement]:
    """Of each stage, the first rank, whose other shares are the longest, and that of most heads."""

    def num_heads(rank: int) -> tuple[int, int]:
        query, kv = Partition(family.outline, sizes).heads(family.outline.attention[0].spec, rank)
        return len(kv), len(query)

    ranks = sorted({0, max(range(sizes.tensor_size), key=num_heads)})
    return [replace(sizes, stage=s, tensor_rank=r) for s in range(sizes.num_stages) for r in ranks]


@torch.no_grad()
def _forecast(config: WorkerConfig, family: Family, memory_bytes: int) -> Forecast:
    record, model = find_record(config.device), family.config
    backend = _create(record, config.options, memory_bytes)
    try:
        setup, max_model_len, max_num_seqs = resolve(config, family, record.name, backend)
        setup = replace(setup, buffers=Buffers(_NO_DATA))
        parts = _Parts(backend, has_planner=bool(record.planner))
        is_stored = bool(model.choices.source and model.choices.source.gguf)  # with its formats
        collectives = _NoCollectives(setup)

        def load() -> Model:
            files = open_checkpoint(config.source, "auto", _NO_DATA) if is_stored else ShapesOnly()
            return load_model(family, files, parts, setup, collectives)

        has_blocks = is_stored or setup.options.quantization in BLOCK_FORMATS
        with Tally(_NO_DATA) as weights:
            loaded = load()
            if is_repacked := has_blocks and record.planner:
                loaded = loaded.lowered(parts, setup)
        weight_bytes = weights.live_bytes
        if is_repacked:  # lowering takes a graph apart
            loaded = load()
        short = loaded._replace(graph=without_repeated_layers(loaded.graph)).lowered(parts, setup)
        with Tally(_NO_DATA) as state:
            runner = Runner(parts, setup, short, collectives)

        buckets = planned_buckets(runner)
        steps = _costs(runner, buckets)
        peak_bytes = max(step.peak_bytes for step in steps)
        free = int(memory_bytes * config.options.memory_utilization)
        free -= weight_bytes + state.live_bytes
        reserve_bytes = backend.memory(setup).planned_reserve_bytes(max(free, 0), peak_bytes)
        memory = _Known(setup, free, peak_bytes, reserve_bytes)
        try:
            num_blocks = size_cache(runner, memory, buckets, config).num_blocks
        except ValueError:
            if config.num_blocks or config.kv_cache_bytes:  # no device would make these right
                raise
            num_blocks = 0
        if config.fits_len_to_cache and num_blocks:
            max_model_len = min(max_model_len, num_blocks * setup.block_size)
        return Forecast(
            device=record.name,
            setup=setup,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            weight_bytes=weight_bytes,
            state_bytes=state.live_bytes,
            peak_bytes=peak_bytes,
            reserve_bytes=reserve_bytes,
            block_bytes=runner.bytes_per_block,
            num_blocks=num_blocks,
            steps=steps,
        )
    finally:
        backend.close()


def _create(record: BackendRecord, options: Options, memory_bytes: int) -> Backend:
    try:
        if record.planner:
            return pkgutil.resolve_name(record.planner)(options, memory_bytes)
        return pkgutil.resolve_name(record.factory)(options)
    except (ImportError, Unavailable) as error:
        way_out = "install that" if record.planner else "ask its makers for a planner"
        raise RuntimeError(f"cannot plan for {record.name} here: {error}; {way_out}") from error


def _costs(runner: Runner, buckets: Buckets) -> list[StepCost]:
    def cost(shape: Shape, *, is_compiled: bool) -> StepCost:
        with Tally(_NO_DATA) as step:
            runner.dummy_run(shape)
        return StepCost(shape, is_compiled, step.peak_bytes, step.largest())

    runner.allocate_cache(0)
    steps = [cost(shape, is_compiled=True) for shape in buckets.shapes]
    limits = runner.setup.limits
    longest, largest = limits.shape(1), limits.shape(limits.max_num_tokens)
    if buckets.bucket(longest) is None:  # warm-up would add it
        steps.append(cost(longest, is_compiled=True))
    if buckets.eager and largest not in buckets.shapes:
        steps.append(cost(largest, is_compiled=False))
    return steps


class _Parts(Backend):
    """A planner's own parts. An ordinary backend's would compute, so portable ones stand in."""

    def __init__(self, backend: Backend, *, has_planner: bool) -> None:
        super().__init__(backend.options)
        self._backend, self.weight_formats = backend, backend.weight_formats
        self.selects_rows_early = has_planner and backend.selects_rows_early
        self._computer = backend if has_planner else Backend(backend.options)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        return self._computer.lower(module, setup)

    def attention(self, setup: Setup) -> Attention:
        own = self._backend.attention(setup)
        return own if self._computer is self._backend else _SizedAttention(own)

    def graphs(self, setup: Setup) -> Graphs:
        return self._backend.graphs(setup)

    def sampler(self, setup: Setup) -> Sampler:
        return self._computer.sampler(setup)

    def transfers(self, setup: Setup) -> Transfers:
        return _NoTransfers(setup)


class _SizedAttention(Attention):
    def __init__(self, real: Attention) -> None:
        super().__init__(real.setup)
        self._real = real

    def bytes_per_block(self, spec: CacheSpec) -> int:
        return self._real.bytes_per_block(spec)


class _NoTransfers(Transfers):
    def upload(self, arrays: Sequence[Ints]) -> Tensor:
        return torch.empty(sum(array.size for array in arrays), dtype=torch.int32, device=_NO_DATA)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        return list


class _NoCollectives(Collectives):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def all_reduce(self, x: Tensor) -> Tensor:
        return super().all_reduce(x) if self.setup.options.deterministic else x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.new_empty((self.setup.options.placement.tensor_size, *x.shape))


class _Known(Memory):
    def __init__(self, setup: Setup, free: int, peak: int, reserve: int) -> None:
        super().__init__(setup)
        self._free, self._peak, self._reserve = free, peak, reserve

    def free_bytes(self) -> int:
        return self._free

    def peak_bytes(self, run: Callable[[], None]) -> int:
        return self._peak

    def reserve_bytes(self) -> int:
        return self._reserve
