"""Sizing the KV cache and compiling the buckets, so that serving does neither."""

import logging
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from ferrule._progress import Progress
from ferrule.backend import Buckets, Handles, Memory, Shape, StepLimits

from .program_file import UnusablePrograms
from .protocol import MIN_SLOTS, SLOTS_PER_SEQ, WorkerConfig
from .runner import Runner
from .state_overlay import blocks_per_slot, is_thrifty
from .units import format_bytes

logger = logging.getLogger(__name__)

# No more cache is made than this many full contexts, or than `max_num_seqs` of them if higher.
_MIN_CACHED_CONTEXTS = 256
_MAX_SLOTS = 2**31  # they are numbered in int32


def planned_buckets(runner: Runner) -> Buckets:
    """The backend's warm-up list, less whatever is above the token budget."""
    wanted, budget = runner.graphs.buckets(), runner.setup.limits.max_num_tokens
    if wanted.eager and isinstance(runner.setup.buffers, Handles):
        raise ValueError(
            "a backend with `Handles` can run only compiled steps, and its buckets are eager; "
            "return `Buckets(shapes)` from `Graphs.buckets`"
        )
    for shape in wanted.shapes:
        if shape.num_tokens > budget:
            logger.warning("Bucket cut, as max_num_batched_tokens is %d: %s", budget, shape)
    return Buckets((s for s in wanted.shapes if s.num_tokens <= budget), eager=wanted.eager)


class CacheSize(NamedTuple):
    num_blocks: int
    num_state_slots: int
    """That this rank has room for. It means nothing if the model has no recurrent layers."""
    buckets: Buckets
    """Those that the profile could run."""
    spare_bytes: int = 0
    """What is left of the engine's share of the memory, if that decided the size."""


def size_cache(runner: Runner, memory: Memory, buckets: Buckets, config: WorkerConfig) -> CacheSize:
    block_bytes = runner.bytes_per_block
    if config.num_blocks:
        _check_size(runner, memory, config.num_blocks, "num_gpu_blocks_override")
        num_slots = _count_state_slots(
            runner, memory.free_bytes() - config.num_blocks * block_bytes
        )
        return CacheSize(config.num_blocks, num_slots, buckets)
    if config.kv_cache_bytes:
        cache_bytes, way_out = config.kv_cache_bytes, "raise kv_cache_memory_bytes"
    else:
        peak, buckets = _profile(runner, memory, buckets)
        peak += runner.images.peak_bytes() if runner.images else 0
        free, reserve = memory.free_bytes(), memory.reserve_bytes()
        cache_bytes = free - peak - reserve
        way_out = (
            f"{format_bytes(free)} is free beside the weights, the largest step takes "
            f"{format_bytes(peak)} and the backend keeps {format_bytes(reserve)}; raise "
            "gpu_memory_utilization, or lower max_num_batched_tokens or max_num_seqs"
        )
        if runner.images:
            way_out += f"; language_model_only saves {format_bytes(runner.images.peak_bytes())}"
    num_slots = _count_state_slots(runner, cache_bytes)
    state_bytes = (num_slots + 1) * runner.bytes_per_state_slot  # one of each is the spare
    if cache_bytes < (least := state_bytes + 2 * block_bytes):
        raise ValueError(
            f"the KV cache needs at least {format_bytes(least)} "
            f"and would get {format_bytes(cache_bytes)}: {way_out}"
        )
    cache_bytes -= state_bytes
    # A stage of a pipeline may have no attention, and so no limit of its own.
    num_blocks = cache_bytes // block_bytes - 1 if block_bytes else _most_blocks(runner)
    if config.kv_cache_bytes:
        _check_size(runner, memory, num_blocks, "kv_cache_memory_bytes")
        return CacheSize(num_blocks, num_slots, buckets)
    limits = runner.setup.limits
    enough = max(limits.max_num_seqs, _MIN_CACHED_CONTEXTS) * limits.max_seq_blocks
    if config.max_cache_tokens:
        enough = min(enough, -(-config.max_cache_tokens // runner.setup.block_size))
    num_blocks = min(num_blocks, enough, _most_blocks(runner))
    return CacheSize(num_blocks, num_slots, buckets, cache_bytes - (num_blocks + 1) * block_bytes)


class Split(NamedTuple):
    """As in `WorkerInfo`."""

    num_blocks: int
    num_state_slots: int
    blocks_per_slot: int = 0


def elastic_split(
    runner: Runner, config: WorkerConfig, fixed: Split, fewest: Callable[[int], int] = int
) -> Split:
    """In the memory of the `fixed` split, which stays unless every rank gains by the change.

    Routed experts are filed on the host by their blocks, so then no block may move.
    """
    if not fixed.num_state_slots or config.num_blocks or not runner.attention.overlays_states:
        return fixed
    sizes, page_bytes = (runner.block_bytes, runner.slot_bytes), sum(runner.block_bytes)
    run_len = -fewest(-blocks_per_slot(*sizes) if page_bytes else 0)
    num_blocks, num_groups = 0, len(runner.setup.cache_groups)
    if page_bytes and run_len and is_thrifty(run_len, *sizes) and not runner.model.routing:
        gained = (fixed.num_state_slots + 1) * runner.bytes_per_state_slot // page_bytes
        most = min(fixed.num_blocks + gained // num_groups, _most_blocks(runner))
        num_blocks = most + -(1 + MIN_SLOTS) * run_len // num_groups
    if (num_blocks := fewest(num_blocks)) < fixed.num_blocks:
        return fixed
    num_slots = min(fixed.num_state_slots, MIN_SLOTS + num_blocks * num_groups // run_len)
    return Split(num_blocks, num_slots, run_len)


def compile_buckets(runner: Runner, buckets: Buckets, *, show_progress: bool) -> Buckets:
    """The buckets that compiled. If none lets one sequence reach full length, one is added."""
    if runner.graphs.skips_warm_up:
        logger.warning("Warm-up is skipped: a request will wait for each bucket's compilation")
        show_progress = False
    runner.dummy_admission()
    for shape in runner.graphs.eager_warm_up():
        runner.dummy_run(shape)
    hidden = not (show_progress and buckets.shapes)
    largest_first = Progress(buckets.shapes[::-1], "Warming up", unit="bucket", disable=hidden)
    ready = Buckets(_compile(runner, largest_first), eager=buckets.eager)

    for longest in missing_longest(ready, runner.setup.limits):
        if longest not in buckets.shapes:
            logger.warning("No bucket reaches max_model_len, so one is added: %s", longest)
            ready = Buckets([*ready.shapes, *_compile(runner, [longest])])
    if not ready.shapes and not ready.eager:
        raise RuntimeError(
            "no bucket compiled (the log has each cause, and at DEBUG its traceback); if they "
            "were too large, lower max_model_len, max_num_batched_tokens or max_num_seqs"
        )
    if not ready.eager and all(shape.max_query_len == 1 for shape in ready.shapes):
        logger.warning(
            "No bucket holds a prompt, so prompts advance one token a step; "
            "if theirs were too large to compile, lower max_num_batched_tokens"
        )
    return ready


def missing_longest(buckets: Buckets, limits: StepLimits) -> list[Shape]:
    """The bucket in which one sequence reaches full length, if none of these lets it."""
    longest = limits.shape(num_tokens=1)
    return [] if buckets.bucket(longest) else [longest]


def _count_state_slots(runner: Runner, cache_bytes: int) -> int:
    """States take up to half of the cache, and at least a sequence's slot and a snapshot."""
    wanted = SLOTS_PER_SEQ * runner.setup.limits.max_num_seqs
    if not (slot_bytes := runner.bytes_per_state_slot):
        return wanted
    return max(min(wanted, cache_bytes // 2 // slot_bytes), MIN_SLOTS)


def _most_blocks(runner: Runner) -> int:
    return (_MAX_SLOTS // runner.setup.block_size - 1) // len(runner.setup.cache_groups)


def _check_size(runner: Runner, memory: Memory, num_blocks: int, argument: str) -> None:
    """A device may promise memory that it lacks, and fail only once cached prefixes fill it."""
    most = _most_blocks(runner)
    if num_blocks > most:
        raise ValueError(
            f"{argument} asks for {num_blocks:,} KV cache blocks and the limit is {most:,}; "
            "lower it, or leave it out"
        )
    if (wanted := num_blocks * runner.bytes_per_block) > (free := memory.free_bytes()):
        logger.warning(
            f"{argument} asks for a KV cache of {format_bytes(wanted)} and {format_bytes(free)} "
            "is free, so memory may run out: lower it, or leave it out"
        )


def _compile(runner: Runner, shapes: Iterable[Shape]) -> list[Shape]:
    if runner.graphs.skips_warm_up:
        runner.postponed.update(shapes := list(shapes))
        return shapes
    compiled = []
    for shape in shapes:
        try:
            runner.dummy_run(shape, compile=True)
        except UnusablePrograms:
            raise
        except Exception as error:
            _drop(runner, shape, error)
        else:
            compiled.append(shape)
    return compiled


def _drop(runner: Runner, shape: Shape, error: Exception) -> None:
    if runner.setup.options.placement.tensor_size > 1:  # the others may be waiting in its sums
        raise RuntimeError(
            f"the bucket of {shape} failed to compile ({error!r}), and under tensor parallelism "
            "none can be dropped; lower max_num_batched_tokens, max_num_seqs or max_model_len"
        ) from error
    logger.warning("Bucket dropped, as it failed to compile: %s: %s", shape, repr(error))
    logger.debug("The failure's traceback", exc_info=error)


def _profile(runner: Runner, memory: Memory, buckets: Buckets) -> tuple[int, Buckets]:
    """The peak of the largest steps, and the buckets less those that failed on the way.

    A failed step's peak says nothing about the steps that will run, so it is measured again.
    """
    runner.allocate_cache(0)
    if buckets.eager:
        limits = runner.setup.limits
        largest = limits.shape(limits.max_num_tokens)
        return memory.peak_bytes(lambda: runner.dummy_run(largest)), buckets

    shapes = set(buckets.shapes)

    def run_largest() -> None:
        for shape in {max(shapes, key=attrgetter(size, *Shape._fields)) for size in Shape._fields}:
            try:
                runner.dummy_run(shape)
            except Exception as error:
                _drop(runner, shape, error)
                shapes.remove(shape)

    while num_shapes := len(shapes):
        peak = memory.peak_bytes(run_largest)
        if len(shapes) == num_shapes:
            return peak, Buckets(shapes)
    return 0, Buckets()
