"""What start-up would arrive at, found by going through it on tensors that have no data."""

from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule._progress import Progress
from ferrule.backend import Buckets, Memory, Placement, Setup, Shape
from ferrule.backend.buffers import NO_DATA
from ferrule.backend.memory import Tally
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family
from ferrule.models.partition import Partition

from .abridge import without_repeated_layers
from .planning import Planner, planned_family
from .protocol import WorkerConfig
from .runner import Runner
from .warm_up import Split, elastic_split, planned_buckets, size_cache

_Results = dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]]


class StepCost(NamedTuple):
    shape: Shape
    is_compiled: bool
    peak_bytes: int
    largest: Tensor
    """The largest temporary, which has no data."""


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    device: str
    setup: Setup
    max_model_len: int
    max_num_seqs: int
    weight_bytes: int
    state_bytes: int
    """What the sampler and the other parts keep between steps."""
    peak_bytes: int
    image_bytes: int
    """What encoding the largest image takes, and the encoded images that are kept."""
    reserve_bytes: int
    block_bytes: int
    num_blocks: int
    """0 if there is no room for a cache."""
    num_state_slots: int
    """0 without recurrent layers."""
    state_slot_bytes: int
    max_blocks: int
    """More than `num_blocks`, if the slots can give their memory up."""
    steps: list[StepCost]

    @property
    def cache_bytes(self) -> int:
        return (self.num_blocks + 1) * self.block_bytes if self.num_blocks else 0

    @property
    def recurrent_bytes(self) -> int:
        return (self.num_state_slots + 1) * self.state_slot_bytes if self.num_state_slots else 0

    @property
    def other_bytes(self) -> int:
        kept_bytes = self.weight_bytes + self.state_bytes + self.recurrent_bytes
        return kept_bytes + self.peak_bytes + self.image_bytes + self.reserve_bytes


def memory_plan(config: WorkerConfig, model: ModelConfig, memory_bytes: int) -> MemoryPlan:
    """Of the rank that has the least room, among those of the sizes in `config`'s placement."""
    family, plans = planned_family(config, model, memory_bytes), []
    if not family.can_be_captured:
        raise ValueError(
            f"the steps of {model.name!r} depend on its weights' values, so they cannot be "
            "planned; `ferrule explain` says why"
        )
    for place in _fullest(family, config.options.placement):
        with closing(Planner(config.placed(place), family, memory_bytes)) as planner:
            plans.append(_plan_rank(config, planner, memory_bytes))
    return min(plans, key=lambda plan: (plan.max_blocks, -plan.other_bytes - plan.cache_bytes))


def _fullest(family: Family, sizes: Placement) -> list[Placement]:
    """Of each stage, the first rank, whose other shares are the longest, and that of most heads."""

    def num_heads(rank: int) -> tuple[int, int]:
        query, kv = Partition(family.outline, sizes).heads(family.outline.attention[0].spec, rank)
        return len(kv), len(query)

    ranks = sorted({0, max(range(sizes.tensor_size), key=num_heads)})
    return [replace(sizes, stage=s, tensor_rank=r) for s in range(sizes.num_stages) for r in ranks]


@torch.no_grad()
def _plan_rank(config: WorkerConfig, planner: Planner, memory_bytes: int) -> MemoryPlan:
    setup = planner.setup
    may_be_repacked = planner.gguf or planner.scheme or setup.options.quantization
    with Tally(NO_DATA) as weights:
        model = planner.load()
        if may_be_repacked:
            model = model.lowered(planner, setup)
    weight_bytes = weights.live_bytes
    if may_be_repacked:  # lowering takes a graph apart
        model = planner.load()
    short = model._replace(graph=without_repeated_layers(model.graph)).lowered(planner, setup)
    with Tally(NO_DATA) as state:
        runner = Runner(planner, setup, short, planner.collectives(setup))

    buckets = planned_buckets(runner)
    steps = _costs(runner, buckets, hidden=not config.show_progress)
    peak_bytes = max(step.peak_bytes for step in steps)
    free = int(memory_bytes * setup.options.memory_utilization) - weight_bytes - state.live_bytes
    reserve_bytes = planner.memory(setup).planned_reserve_bytes(max(free, 0), peak_bytes)
    memory = _Known(setup, free, peak_bytes, reserve_bytes)
    try:
        num_blocks, num_slots, *_ = size_cache(runner, memory, buckets, config)
    except ValueError:
        if config.num_blocks or config.kv_cache_bytes:  # no device would make these right
            raise
        num_blocks = num_slots = 0
    fixed = Split(num_blocks, num_slots if model.state_shapes else 0)
    max_blocks = elastic_split(runner, config, fixed).num_blocks
    max_model_len = planner.max_model_len
    if config.fits_len_to_cache and num_blocks:
        max_model_len = min(max_model_len, max_blocks * setup.block_size)
    return MemoryPlan(
        device=planner.name,
        setup=setup,
        max_model_len=max_model_len,
        max_num_seqs=planner.max_num_seqs,
        weight_bytes=weight_bytes,
        state_bytes=state.live_bytes,
        peak_bytes=peak_bytes,
        image_bytes=runner.images.peak_bytes() if runner.images else 0,
        reserve_bytes=reserve_bytes,
        block_bytes=runner.bytes_per_block,
        num_blocks=num_blocks,
        num_state_slots=fixed.num_state_slots,
        state_slot_bytes=runner.bytes_per_state_slot,
        max_blocks=max_blocks,
        steps=steps,
    )


def _costs(runner: Runner, buckets: Buckets, *, hidden: bool) -> list[StepCost]:
    def cost(shape: Shape, *, is_compiled: bool) -> StepCost:
        with _QuickTally(results) as step:
            runner.dummy_run(shape)
        return StepCost(shape, is_compiled, step.peak_bytes, step.largest())

    runner.allocate_cache(0)
    results: _Results = {}
    shown = Progress(buckets.shapes, "Planning", unit="bucket", leave=False, disable=hidden)
    steps = [cost(shape, is_compiled=True) for shape in shown]
    limits = runner.setup.limits
    longest, largest = limits.shape(1), limits.shape(limits.max_num_tokens)
    if buckets.bucket(longest) is None:  # warm-up would add it
        steps.append(cost(longest, is_compiled=True))
    if buckets.eager and largest not in buckets.shapes:
        steps.append(cost(largest, is_compiled=False))
    return steps


class _QuickTally(Tally):
    """With no data, torch works out a pointwise result in Python, which is slow.

    Decoding quantised weights repeats the same few thousands of times, so `results` keeps them.
    """

    def __init__(self, results: _Results) -> None:
        super().__init__(NO_DATA)
        self._results = results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.pointwise in op.tags and not op._schema.is_mutable and not kwargs:
            op = partial(self._recall, op)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _recall(self, op: Any, *args: Any) -> Any:
        key = op, *map(_facts, args)
        if known := self._results.get(key):
            shape, strides, dtype = known
            return torch.empty_strided(shape, strides, dtype=dtype, device=NO_DATA)
        if isinstance(result := op(*args), Tensor) and result.device == NO_DATA:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


def _facts(x: Any) -> Hashable:
    return (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else repr(x)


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
