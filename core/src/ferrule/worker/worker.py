"""A model on a backend, from start-up to close."""

import gc
import logging
import os
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ferrule.backend import (
    AheadOfTime,
    Backend,
    Buckets,
    Collectives,
    Memory,
    Setup,
    num_host_cores,
)
from ferrule.backend.buffers import torch_device
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family
from ferrule.models.model import Model, load_model
from ferrule.models.weight_loader import staging_device
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import map_files, open_checkpoint
from ferrule.weights.update import Tensors, by_name, read_folder

from .cache_check import check_fp8_cache
from .discovery import create_backend
from .host_cache import HostSize, size_host_cache
from .phases import Phase, enter, joining
from .processed_logprobs import ProcessedLogprobsRunner
from .program_file import ProgramFile
from .protocol import DeferredSampling, Step, StepResult, WorkerConfig, WorkerInfo
from .ranks import Ranks
from .resolve import model_choices, resolve
from .routed_experts import RoutedExpertsAndLogprobsRunner, RoutedExpertsRunner, route_layout
from .runner import Runner
from .transfer.messages import Manifest, Meeting
from .transfer.receiver import Receiver
from .units import dtype_name, format_bytes
from .updates import WeightUpdater, Writes
from .warm_up import compile_buckets, planned_buckets, size_cache

logger = logging.getLogger(__name__)

# By whether logprobs are processed, and whether routed experts are returned.
_RUNNERS: dict[tuple[bool, bool], type[Runner]] = {
    (False, False): Runner,
    (True, False): ProcessedLogprobsRunner,
    (False, True): RoutedExpertsRunner,
    (True, True): RoutedExpertsAndLogprobsRunner,
}

# Loading a model starts PyTorch's OpenMP threads, which a forked child would wait for in vain.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Worker:
    """A worker extension may use `rank`, `replica`, `device` and `load_weights`."""

    unused_share: float
    """Of the memory that `gpu_memory_utilization` allows, what `max_cache_tokens` left alone."""

    def __init__(self, config: WorkerConfig) -> None:
        limit_threads(config.options.placement.num_local_workers)
        device, self._backend = create_backend(config.device, config.options)
        self._runner: Runner | None = None
        self._memory: Memory | None = None
        if "images" not in self._backend.features:
            config = replace(config, language_model_only=True)
        self._model: Model | None = None
        self._updater: WeightUpdater | None = None
        self._staged: Writes | None = None
        self._receiver: Receiver | None = None
        self._has_changed = False
        self._config = replace(config, source=replace(config.source))  # without the files it parses
        self.rank, self.replica = config.options.placement.rank, config.replica
        try:
            if config.must_sleep:
                _check_can_sleep(self._backend, device)
            if config.options.adapts_experts and config.source.gguf:
                raise ValueError(
                    "GGUF does not say how transformers lays experts out; leave out "
                    "enable_expert_lora, or use the model's safetensors"
                )
            model = ModelConfig.load(config.source, config.hf_overrides, model_choices(config))
            self.info = self._start(config, model, device)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # their locals hold the weights
            self.close()
            if isinstance(error, torch.OutOfMemoryError):
                sizes = ". ".join(str(error).split(". ")[:3])  # the request, and what was free
                raise ValueError(
                    f"{config.source.name!r} does not fit on {device} ({sizes}); use a smaller "
                    "model or quantization, or lower max_num_batched_tokens, max_num_seqs or the "
                    "KV cache's size if it was given"
                ) from error
            raise

    def execute(self, step: Step) -> Callable[[], StepResult]:
        assert self._runner
        return self._runner.execute(step)

    def defer(self, step: Step) -> DeferredSampling:
        assert self._runner
        return self._runner.defer(step)

    def num_late_compilations(self) -> int:
        if not self._runner:  # it sleeps
            return 0
        return self._runner.graphs.num_compilations() - self._num_compilations

    def close(self) -> None:
        self._drop_runner()
        self._leave_trainer()
        self._memory = self._model = self._updater = self._staged = None
        gc.collect()  # programs refer back to their runner
        self._backend.close()

    @torch.no_grad()
    def call(
        self,
        method: str | Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None,
    ) -> list[Any]:
        if not isinstance(method, str):
            return [method(self, *args, **kwargs)]
        if not callable(bound := getattr(self, method, None)):
            raise ValueError(
                f"the worker has no method {method!r}; give it one with worker_extension_cls"
            )
        return [bound(*args, **kwargs)]

    @property
    def device(self) -> torch.device:
        return torch_device(self._setup.buffers)

    @property
    def model_runner(self) -> SimpleNamespace:
        """vLLM's way to `load_weights`, which trainers' extensions take."""
        return SimpleNamespace(model=SimpleNamespace(load_weights=self.load_weights))

    def load_weights(self, weights: Tensors | str) -> None:
        """Update this rank, from whole tensors or a folder. Every rank must get the same."""
        self.stage_weights(weights)
        self.commit_weights()

    def reload_weights(self, weights_path: str | None = None) -> None:
        """By default, from the model's own files as they are now."""
        source, load_format = self._config.source, self._config.load_format
        self.load_weights(weights_path or map_files(source.weight_files(load_format)))

    def stage_weights(self, weights: Tensors | str, load_format: str = "auto") -> None:
        """Check an update, and change nothing."""
        self._staged, updater = None, self._checked_updater()
        tensors = (
            read_folder(weights, load_format) if isinstance(weights, str) else by_name(weights)
        )
        self._staged = updater.plan(self._backend, tensors)

    def commit_weights(self) -> None:
        writes, self._staged = self._staged, None
        assert writes is not None
        self.abandon_transfer()
        self._write(writes)

    def join_trainer(self, *fields: Any) -> None:
        """They are those of a `Meeting`."""
        self._checked_updater().all_runs(self._backend)
        self.abandon_transfer()
        self._leave_trainer()
        rank = self.replica * self._setup.options.placement.world_size + self.rank
        self._receiver = Receiver(Meeting(*fields), rank, self.device)

    def start_transfer(self) -> None:
        self.abandon_transfer()
        self._checked_updater().provisional = set()

    def receive_transfer(self, *fields: Any) -> None:
        """They are those of a `Manifest`."""
        assert self._receiver
        self._receiver.receive(
            Manifest(*fields),
            lambda tensors: self._updater_in_transfer().check(self._backend, tensors),
            lambda tensors: self._write(self._updater_in_transfer().plan(self._backend, tensors)),
        )

    def finish_transfer(self) -> None:
        self._updater_in_transfer().provisional = None

    def abandon_transfer(self) -> None:
        self._checked_updater().abandon()

    def forget_images(self) -> None:
        if self._runner and self._runner.images:
            self._runner.images.forget()

    def discard_weights(self) -> None:
        self._checked_updater().discard(self._backend)

    def weights_condition(self) -> tuple[bool, bool]:
        """Whether they were written since `acknowledge_change`, and whether all are there."""
        assert self._updater
        return self._has_changed, not (self._updater.lost or self._updater.provisional)

    def acknowledge_change(self) -> None:
        self._has_changed = False

    def check_sleep(self, level: int) -> None:
        _check_can_sleep(self._backend, self.info.device)
        if level == 2:  # the weights must be able to come back
            self._checked_updater().all_runs(self._backend)

    def sleep(self, level: int) -> None:
        self._drop_runner()
        if level == 2:
            self.discard_weights()
        if not self._backend.rebuilds_cheaply:
            self._memory = None
            self._checked_updater().stow(keeps_weights=level == 1)
        elif level == 2:
            self._model = self._memory = None
            self._backend.close()
            _, self._backend = create_backend(self.info.device, self._config.options)
        gc.collect()
        self._backend.release_memory()

    def has_runner(self) -> bool:
        return self._runner is not None

    def get_ready(self) -> None:
        """Make again what sleep or an update has dropped."""
        if self._runner:
            return
        try:
            self._runner = self._ready_runner()
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # their locals hold the cache
            raise ValueError(
                f"the engine cannot wake, as {self.info.device} has less memory free than when it "
                "started; free the trainer's, as with torch.cuda.empty_cache(), and call wake_up()"
            ) from error
        self._num_compilations = self._runner.graphs.num_compilations()

    def _ready_runner(self) -> Runner:
        info, updater = self.info, self._checked_updater()
        updater.stowage.restore()
        self._model = self._model or updater.rebuild(self._backend)
        runner = self._new_runner(self._model)
        if self._config.host_cache_bytes:
            runner.allocate_host_pages(HostSize(info.num_host_pages, info.num_host_snapshots))
        runner.allocate_cache(info.num_blocks, info.num_state_slots)
        if not self._backend.rebuilds_cheaply:
            compile_buckets(runner, info.buckets, show_progress=False)
            self._memory = self._backend.memory(self._setup)
            self._memory.hold(runner.images.peak_bytes() if runner.images else 0)
        return runner

    def _checked_updater(self) -> WeightUpdater:
        if "weight_updates" not in self._backend.features:
            raise ValueError(
                f"the {self.info.device} backend does not support weight updates; start a new "
                "engine, or use another device"
            )
        assert self._updater
        return self._updater

    def _updater_in_transfer(self) -> WeightUpdater:
        if (updater := self._checked_updater()).provisional is None:
            raise ValueError("no update has begun, or it has failed; call /start_weight_update")
        return updater

    def _write(self, writes: Writes) -> None:
        self._has_changed = True
        if self._backend.rebuilds_cheaply:
            self._drop_runner()
            self._model = None
        self.forget_images()
        self._checked_updater().write(self._backend, writes)

    def _leave_trainer(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver:
            receiver.close()

    def _new_runner(self, model: Model) -> Runner:
        return new_runner(self._backend, self._setup, model, self._collectives)

    def _drop_runner(self) -> None:
        if self._runner and self._runner.host_copier:
            self._runner.host_copier.finish()  # before the cache's memory is given to others
        self._runner = None

    @torch.no_grad()
    def _start(self, config: WorkerConfig, model_config: ModelConfig, device: str) -> WorkerInfo:
        backend, family = self._backend, find_family(model_config)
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
        model = self._model = load_lowered(config, family, backend, setup, collectives)
        self._setup, self._collectives = setup, collectives
        self._updater = WeightUpdater(self._config, model_config, model, setup, collectives)
        runner = self._runner = self._new_runner(model)
        enter(Phase.WARMING_UP)

        # First, as it waits for the slowest rank's load, and a device's collective would give up.
        buckets = ranks.common(planned_buckets(runner))
        runner.build_ahead()
        if setup.options.fp8_cache and config.load_format != "dummy":
            exact = replace(setup, options=replace(setup.options, fp8_cache=False))
            check_fp8_cache(config.source.name, runner, Runner(backend, exact, model, collectives))
        host = _allocate_host_pages(runner, ranks, config.host_cache_bytes, family)
        memory = self._memory = backend.memory(setup)
        num_blocks, num_slots, buckets, spare_bytes = size_cache(runner, memory, buckets, config)
        self.unused_share = min(spare_bytes / share_bytes, 1) if share_bytes > 0 else 0
        num_blocks, buckets = ranks.fewest(num_blocks), ranks.common(buckets)
        num_slots = ranks.fewest(num_slots) if family.outline.states else 0
        if programs:
            assert isinstance(runner.graphs, AheadOfTime)
            num_slots, runner.graphs.skips_warm_up = programs.manifest.num_state_slots, False
            runner.compile = partial(programs.load, runner.graphs)
        runner.allocate_cache(num_blocks, num_slots)
        buckets = ranks.common(compile_buckets(runner, buckets, show_progress=config.show_progress))
        for bucket in buckets.shapes:
            runner.dummy_handover(bucket)
        memory.hold(runner.images.peak_bytes() if runner.images else 0)
        self._num_compilations = runner.graphs.num_compilations()

        max_model_len = _reachable_len(max_model_len, buckets, setup.block_size)
        if config.fits_len_to_cache:
            max_model_len = min(max_model_len, num_blocks * setup.block_size)
        _log_capacity(num_blocks, setup.block_size, runner.bytes_per_block, max_model_len)
        if num_slots:
            _log_state_slots(num_slots, runner.bytes_per_state_slot, max_num_seqs)
        return WorkerInfo(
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
            num_host_snapshots=host.num_snapshots,
            route_layout=route_layout(model, setup),
            can_replay=bool(num_slots and config.drafting),
            has_drafter=bool(family.drafter),
            defers_sampling=runner.graphs.retains_logits
            and backend.overlap == place.num_stages == 1,
        )


def limit_threads(num_workers: int) -> None:
    """PyTorch takes a thread for each core of the machine, whatever the container's quota."""
    share = max(num_host_cores() // num_workers, 1)
    is_chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not is_chosen and torch.get_num_threads() > share:
        torch.set_num_threads(share)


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


def _check_can_sleep(backend: Backend, device: str) -> None:
    if "sleep" not in backend.features:
        raise ValueError(
            f"the {device} backend does not support sleep mode; leave the trainer room with "
            "gpu_memory_utilization, as update_weights needs no sleep"
        )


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


def _log_state_slots(num_slots: int, slot_bytes: int, max_num_seqs: int) -> None:
    logger.info(
        f"Recurrent states: {num_slots:,} slots ({format_bytes(num_slots * slot_bytes)}), "
        f"for up to {min(num_slots - 1, max_num_seqs):,} sequences at once and for cached prefixes"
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
