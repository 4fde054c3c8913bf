"""From a backend and a checkpoint to a warm runner, with its cache."""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ferrule.backend import (
    AheadOfTime,
    Backend,
    Buckets,
    Collectives,
    DraftCost,
    ExpertMLPSpec,
    Memory,
    Setup,
)
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family
from ferrule.models.model import Model, load_model
from ferrule.models.weight_loader import staging_device
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import open_checkpoint

from .cache_check import check_fp8_cache
from .host_cache import HostSize, size_host_cache
from .phases import Phase, enter, joining
from .processed_logprobs import ProcessedLogprobsRunner
from .program_file import ProgramFile
from .protocol import WorkerConfig, WorkerInfo
from .ranks import Ranks
from .resolve import resolve
from .routed_experts import RoutedExpertsAndLogprobsRunner, RoutedExpertsRunner, route_layout
from .runner import Runner
from .units import dtype_name, format_bytes
from .warm_up import Split, compile_buckets, elastic_split, planned_buckets, size_cache

logger = logging.getLogger(__name__)

_EXPERTS_COST = 0.5  # steps, for reading the experts that only one more token goes to

# By whether logprobs are processed, and whether routed experts are returned.
_RUNNERS: dict[tuple[bool, bool], type[Runner]] = {
    (False, False): Runner,
    (True, False): ProcessedLogprobsRunner,
    (False, True): RoutedExpertsRunner,
    (True, True): RoutedExpertsAndLogprobsRunner,
}


class Started(NamedTuple):
    info: WorkerInfo
    runner: Runner
    memory: Memory
    collectives: Collectives | None
    unused_share: float


@torch.no_grad()
def start(
    config: WorkerConfig, model_config: ModelConfig, device: str, backend: Backend
) -> Started:
    family = find_family(model_config)
    setup, max_model_len, max_num_seqs = resolved = resolve(config, family, device, backend)
    programs = None
    if config.compiled_programs:
        programs = ProgramFile(config, backend, device, resolved)
        config = replace(config, num_blocks=programs.manifest.num_blocks)
    logger.info("Loading %r on %s in %s", config.source.name, device, dtype_name(setup.dtype))
    if family.skips_images:
        logger.info("Only the language model runs, so images will be refused")
    if config.drafting and config.drafting.drafter and not family.drafter:
        logger.warning(
            "Ferrule knows no MTP layer in %r, so it makes no drafts. The answers are the "
            "same. The method 'suffix' works with any model",
            config.source.name,
        )
    place = setup.options.placement
    with joining():
        ranks = Ranks(place, config.rendezvous)
        collectives = backend.collectives(setup) if place.world_size > 1 else None
    share_bytes = backend.memory(setup).free_bytes() if config.max_cache_tokens else 0
    model = load_lowered(config, family, backend, setup, collectives)
    runner = new_runner(backend, setup, model, collectives)
    enter(Phase.WARMING_UP)

    # First, as it waits for the slowest rank's load, and a device's collective would give up.
    buckets = ranks.common(planned_buckets(runner))
    runner.build_ahead()
    if setup.options.fp8_cache and config.load_format != "dummy":
        exact = replace(setup, options=replace(setup.options, fp8_cache=False))
        check_fp8_cache(config.source.name, runner, Runner(backend, exact, model, collectives))
    host = _allocate_host_pages(runner, ranks, config.host_cache_bytes, family)
    memory = backend.memory(setup)
    num_blocks, num_slots, buckets, spare_bytes = size_cache(runner, memory, buckets, config)
    unused_share = min(spare_bytes / share_bytes, 1) if share_bytes > 0 else 0
    num_blocks, buckets = ranks.fewest(num_blocks), ranks.common(buckets)
    num_slots = ranks.fewest(num_slots) if family.outline.states else 0
    if programs:
        assert isinstance(runner.graphs, AheadOfTime)
        num_slots, runner.graphs.skips_warm_up = programs.manifest.num_state_slots, False
        runner.compile = partial(programs.load, runner.graphs)
    split = elastic_split(runner, config, Split(num_blocks, num_slots), ranks.fewest)
    num_blocks, num_slots, blocks_per_slot = split
    runner.allocate_cache(*split)
    buckets = ranks.common(compile_buckets(runner, buckets, show_progress=config.show_progress))
    for bucket in buckets.shapes:
        runner.dummy_exchange(bucket)
    memory.hold(runner.images.peak_bytes() if runner.images else 0)

    max_model_len = _reachable_len(max_model_len, buckets, setup.block_size)
    if config.fits_len_to_cache:
        max_model_len = min(max_model_len, num_blocks * setup.block_size)
    _log_capacity(num_blocks, setup.block_size, runner.bytes_per_block, max_model_len)
    info = WorkerInfo(
        device=device,
        dtype=dtype_name(setup.dtype),
        vocab_size=setup.vocab_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_logprobs=setup.max_logprobs,
        block_size=setup.block_size,
        num_blocks=num_blocks,
        windows=tuple(spec.window for spec in setup.cache_groups),
        limits=setup.limits,
        buckets=buckets,
        overlap=backend.overlap if place.num_stages == 1 else place.num_stages - 1,
        num_stages=place.num_stages,
        rope_switch=model.rope_switch,
        has_mrope=bool(family.mrope),
        takes_images=family.takes_images,
        keeps_images_whole=any(spec.sees_ahead for spec in setup.cache_groups),
        skips_images=family.skips_images,
        num_adapter_slots=setup.options.num_adapter_slots,
        adapter_targets=model.adapters.targets if model.adapters else {},
        expert_targets=model.adapters.expert_targets if model.adapters else {},
        num_host_pages=host.num_pages,
        num_state_slots=num_slots,
        blocks_per_slot=blocks_per_slot,
        num_host_snapshots=host.num_snapshots,
        route_layout=route_layout(model, setup),
        max_replay_len=model.max_replay_len,
        has_drafter=bool(family.drafter),
        overlaps_drafts=runner.acceptor is not None,
        drops_trials=runner.drops_trials,
        draft_cost=_draft_cost(backend, model, place.num_stages),
        defers_sampling=runner.graphs.retains_logits and backend.overlap == place.num_stages == 1,
    )
    if num_slots:
        _log_state_slots(info, runner.bytes_per_state_slot)
    return Started(info, runner, memory, collectives, unused_share)


def new_runner(
    backend: Backend, setup: Setup, model: Model, collectives: Collectives | None = None
) -> Runner:
    kind = _RUNNERS[setup.options.processed_logprobs, model.routing is not None]
    return kind(backend, setup, model, collectives)


def load_lowered(
    config: WorkerConfig,
    family: Family,
    backend: Backend,
    setup: Setup,
    collectives: Collectives | None,
) -> Model:
    device = staging_device(backend, setup)
    checkpoint = open_checkpoint(config.source, config.load_format, device, family.scheme)
    model = load_model(
        family,
        checkpoint,
        backend,
        setup,
        collectives,
        config.show_progress,
        free_bytes=lambda: backend.memory(setup).free_bytes(),
    )
    del checkpoint  # unmap the files before the backend packs its copy
    model = model.lowered(backend, setup)
    if left := Counter(w.kind for node in model.graph.nodes if not node.kernel for w in node.work):
        counts = ", ".join(f"{count} {kind}" for kind, count in left.most_common())
        logger.info("These ops fall back to their references (see `ferrule explain`): %s", counts)
    return model


def _allocate_host_pages(
    runner: Runner, ranks: Ranks, total_bytes: int, family: Family
) -> HostSize:
    if not total_bytes:
        return HostSize(0, 0)
    setup, page_bytes = runner.setup, sum(runner.block_bytes)
    slot_bytes = runner.bytes_per_state_slot if family.outline.states else None
    size = size_host_cache(total_bytes, page_bytes, slot_bytes, setup, ranks)
    runner.allocate_host_pages(size)
    num_tokens = size.num_pages // len(setup.cache_groups) * setup.block_size
    kept = f"{num_tokens:,} tokens ({format_bytes(size.num_pages * page_bytes)})"
    if count := size.num_snapshots:
        kept += f" and {count:,} snapshots ({format_bytes(count * runner.bytes_per_state_slot)})"
    logger.info("Host memory keeps %s", kept)
    return size


def _draft_cost(backend: Backend, model: Model, num_stages: int) -> DraftCost | None:
    """Recurrent layers need a side graph for drafts, and an op's reference may cost anything."""
    cost, nodes = backend.draft_cost, model.graph.nodes
    if not cost or num_stages > 1 or model.state_shapes or not all(node.kernel for node in nodes):
        return None
    is_mixture = any(isinstance(work.spec, ExpertMLPSpec) for node in nodes for work in node.work)
    return cost._replace(per_token=cost.per_token + _EXPERTS_COST * is_mixture)


def _reachable_len(max_model_len: int, buckets: Buckets, block_size: int) -> int:
    """Smaller steps cannot shorten a context, so the longest bucket bounds every sequence."""
    if buckets.eager:
        return max_model_len
    reach = block_size * max(min(s.max_seq_blocks, s.num_blocks) for s in buckets.shapes)
    if reach < max_model_len:
        logger.warning(
            "max_model_len is lowered from %d to %d: no longer bucket compiled",
            max_model_len,
            reach,
        )
    return min(reach, max_model_len)


def _log_state_slots(info: WorkerInfo, slot_bytes: int) -> None:
    num_slots, max_num_seqs = info.max_state_slots, info.max_num_seqs
    logger.info(
        f"Recurrent states: {num_slots:,} slots ({format_bytes(num_slots * slot_bytes)}), "
        f"for up to {min(num_slots - 1, max_num_seqs):,} sequences at once and for cached prefixes"
        + ". They share the KV cache's memory, and take it as needed"
        * bool(info.blocks_per_slot)
    )


def _log_capacity(num_blocks: int, block_size: int, block_bytes: int, max_model_len: int) -> None:
    num_tokens = num_blocks * block_size
    logger.info(
        f"KV cache: {num_tokens:,} tokens in {num_blocks:,} blocks "
        f"({format_bytes(num_blocks * block_bytes)}), "
        f"enough for {num_tokens / max_model_len:.1f} contexts of {max_model_len:,} tokens"
    )
    if num_tokens < max_model_len:
        logger.warning(
            f"The KV cache holds {num_tokens:,} tokens, fewer than max_model_len="
            f"{max_model_len:,}: longer requests will be refused"
        )
