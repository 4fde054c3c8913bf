"""A model on a backend, from start-up to close."""

import gc
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from ferrule.backend import (
    Backend,
    Memory,
    num_host_cores,
)
from ferrule.backend.buffers import torch_device
from ferrule.models.config import ModelConfig
from ferrule.models.model import Model
from ferrule.weights.checkpoint import map_files
from ferrule.weights.update import Tensors, by_name, read_folder

from .discovery import create_backend
from .host_cache import HostSize
from .protocol import DeferredSampling, Step, StepResult, WorkerConfig
from .resolve import model_choices
from .runner import Runner
from .start_up import new_runner, start
from .transfer.messages import Manifest, Meeting
from .transfer.receiver import Receiver
from .updates import WeightUpdater, Writes
from .warm_up import compile_buckets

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
            self._start(config, model, device)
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

    def _start(self, config: WorkerConfig, model_config: ModelConfig, device: str) -> None:
        started = start(config, model_config, device, self._backend)
        self.info, runner, self._memory, self._collectives, self.unused_share = started
        self._runner, self._model, self._setup = runner, runner.model, runner.setup
        self._num_compilations = runner.graphs.num_compilations()
        self._updater = WeightUpdater(
            self._config, model_config, runner.model, runner.setup, self._collectives
        )

    def _ready_runner(self) -> Runner:
        info, updater = self.info, self._checked_updater()
        updater.stowage.restore()
        self._model = self._model or updater.rebuild(self._backend)
        runner = new_runner(self._backend, self._setup, self._model, self._collectives)
        if self._config.host_cache_bytes:
            runner.allocate_host_pages(HostSize(info.num_host_pages, info.num_host_snapshots))
        runner.allocate_cache(info.num_blocks, info.num_state_slots, info.blocks_per_slot)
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

    def _drop_runner(self) -> None:
        if self._runner and self._runner.host_copier:
            self._runner.host_copier.finish()  # before the cache's memory is given to others
        self._runner = None


def limit_threads(num_workers: int) -> None:
    """PyTorch takes a thread for each core of the machine, whatever the container's quota."""
    share = max(num_host_cores() // num_workers, 1)
    is_chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not is_chosen and torch.get_num_threads() > share:
        torch.set_num_threads(share)


def _check_can_sleep(backend: Backend, device: str) -> None:
    if "sleep" not in backend.features:
        raise ValueError(
            f"the {device} backend does not support sleep mode; leave the trainer room with "
            "gpu_memory_utilization, as update_weights needs no sleep"
        )
