"""Sizing the KV cache and compiling the buckets, so that serving does neither."""

import logging
from collections.abc import Iterable
from operator import attrgetter

from tqdm import tqdm

from ferrule.backend import Buckets, Memory, Shape

from .protocol import WorkerConfig
from .runner import Runner

logger = logging.getLogger(__name__)

# No more cache is made than this many full contexts, or than `max_num_seqs` of them if higher.
_MIN_CACHED_CONTEXTS = 256


def planned_buckets(runner: Runner) -> Buckets:
    """The backend's warm-up list, less whatever is above the token budget."""
    wanted, budget = runner.graphs.buckets(), runner.setup.limits.max_num_tokens
    for shape in wanted.shapes:
        if shape.num_tokens > budget:
            logger.warning("Bucket cut, as max_num_batched_tokens is %d: %s", budget, shape)
    return Buckets((s for s in wanted.shapes if s.num_tokens <= budget), eager=wanted.eager)


def count_blocks(runner: Runner, memory: Memory, buckets: Buckets, config: WorkerConfig) -> int:
    if config.num_blocks:
        return config.num_blocks
    if config.kv_cache_bytes:
        cache_bytes, way_out = config.kv_cache_bytes, "raise kv_cache_memory_bytes"
    else:
        runner.allocate_cache(0)
        peak = memory.peak_bytes(lambda: _run_largest(runner, buckets))
        free, reserve = memory.free_bytes(), memory.reserve_bytes()
        cache_bytes = free - peak - reserve
        way_out = (
            f"{format_bytes(free)} is free beside the weights, the largest step takes "
            f"{format_bytes(peak)} and the backend keeps {format_bytes(reserve)}; raise "
            "gpu_memory_utilization, or lower max_num_batched_tokens or max_num_seqs"
        )
    num_blocks = cache_bytes // runner.bytes_per_block - 1  # one is the spare
    if num_blocks < 1:
        raise ValueError(
            f"the KV cache needs at least {format_bytes(2 * runner.bytes_per_block)} "
            f"and would get {format_bytes(cache_bytes)}: {way_out}"
        )
    if config.kv_cache_bytes:
        return num_blocks
    limits = runner.setup.limits
    return min(num_blocks, max(limits.max_num_seqs, _MIN_CACHED_CONTEXTS) * limits.max_seq_blocks)


def compile_buckets(runner: Runner, buckets: Buckets, *, show_progress: bool) -> Buckets:
    """The buckets that compiled. If none lets one sequence reach full length, one is added."""
    runner.rehearse_admission()
    for shape in runner.graphs.eager_warm_up():
        runner.rehearse(shape)
    hidden = None if show_progress and buckets.shapes else True  # None hides it from log files
    largest_first = tqdm(buckets.shapes[::-1], "Warming up", unit="bucket", disable=hidden)
    ready = Buckets(_compile(runner, largest_first), eager=buckets.eager)

    longest = runner.setup.limits.shape(num_tokens=1)
    if ready.bucket(longest) is None and longest not in buckets.shapes:
        logger.warning("No bucket reaches max_model_len, so one is added: %s", longest)
        ready = Buckets([*ready.shapes, *_compile(runner, [longest])])
    if not ready.shapes and not ready.eager:
        raise RuntimeError(
            "no bucket compiled (the log has each cause); lower max_model_len, "
            "max_num_batched_tokens or max_num_seqs, or pass enforce_eager=True"
        )
    return ready


def format_bytes(num_bytes: int) -> str:
    num_bytes = max(num_bytes, 0)
    unit, size = next(
        (unit, size)
        for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
        if num_bytes >= size or unit == "KiB"
    )
    return f"{num_bytes / size:.1f} {unit}"


def _compile(runner: Runner, shapes: Iterable[Shape]) -> list[Shape]:
    compiled = []
    for shape in shapes:
        try:
            runner.rehearse(shape, compile=True)
        except Exception as error:
            logger.warning("Bucket dropped, as it failed to compile: %s: %r", shape, error)
            logger.debug("The failure's traceback", exc_info=error)
        else:
            compiled.append(shape)
    return compiled


def _run_largest(runner: Runner, buckets: Buckets) -> None:
    limits = runner.setup.limits
    if buckets.eager:
        runner.rehearse(limits.shape(limits.max_num_tokens))
        return
    ran: set[Shape] = set()
    failed: set[Shape] = set()
    for size in Shape._fields:
        for shape in sorted(buckets.shapes, key=attrgetter(size, *Shape._fields), reverse=True):
            if shape in ran:
                break
            if shape in failed:
                continue
            try:
                runner.rehearse(shape)
            except Exception:  # warm-up will meet the same fault, and report it
                failed.add(shape)
            else:
                ran.add(shape)
                break
