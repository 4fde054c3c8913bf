"""The backend under test, with whatever of it is running."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import torch

from ferrule.backend import Backend, CacheSpec, Options, Setup, StepLimits
from ferrule.weights.source import ModelSource
from ferrule.worker import warm_up
from ferrule.worker.discovery import create_backend
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.resolve import check_option_names
from ferrule.worker.units import dtype_name
from ferrule.worker.worker import Worker

from .tiny_models import TinyModel

MAX_NUM_SEQS = 24
NUM_ADAPTER_SLOTS = 3
_MEMORY_UTILIZATION = 0.05  # so that many processes can check one device at once


class Unsupported(Exception):
    """The backend does not declare what a check needs. The message says what."""


class Launch(NamedTuple):
    """All that tells one of the suite's engines from another."""

    model: TinyModel
    dtype: str | None = None
    """None is the backend's first."""
    deterministic: bool = False
    enforce_eager: bool = False
    profiles_memory: bool = False
    adapter_rank: int = 0
    """0 is without LoRA."""
    host_cache: bool = False


class Target:
    """A backend, named as users name it. Start-up is slow, so the last engine is kept running."""

    def __init__(self, device: str, backend_options: Mapping[str, Any] | None = None) -> None:
        self.device = device
        self.backend_options = dict(backend_options or {})
        self._cleanup = ExitStack()
        self._started: dict[Launch, Worker | Exception] = {}
        self._warnings: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop what is running. A later check starts what it needs again."""
        self._started.clear()
        self._cleanup.close()


def open_backend(
    target: Target,
    *features: str,
    dtype: str | None = None,
    memory_utilization: float = _MEMORY_UTILIZATION,
) -> Backend:
    """A fresh backend in place of whatever ran before, if it declares what a check needs."""
    target.close()
    options = Options(
        memory_utilization=memory_utilization,
        backend_options=target.backend_options,
        num_adapter_slots=NUM_ADAPTER_SLOTS * ("lora" in features),
    )
    _, backend = create_backend(target.device, options)
    target._cleanup.callback(backend.close)
    check_option_names(options, target.device, backend)
    if missing := [feature for feature in features if feature not in backend.features]:
        raise Unsupported(f"{target.device} does not declare the feature {missing[0]}")
    if dtype and getattr(torch, dtype) not in backend.dtypes:
        raise Unsupported(f"{target.device} does not declare the dtype {dtype}")
    return backend


def part_setup(
    backend: Backend,
    *,
    dtype: str | None = None,
    block_size: int | None = None,
    cache_groups: tuple[CacheSpec, ...] = (CacheSpec(num_kv_heads=2, head_dim=64),),
    vocab_size: int = 1003,
) -> Setup:
    """For checking one part with no engine around it."""
    block_size = block_size or backend.block_sizes[0]
    return Setup(
        options=backend.options,
        buffers=backend.buffers(),
        dtype=getattr(torch, dtype) if dtype else backend.dtypes[0],
        block_size=block_size,
        limits=StepLimits(max_num_tokens=256, max_num_seqs=32, max_seq_blocks=1280 // block_size),
        vocab_size=vocab_size,
        max_logprobs=20,
        cache_groups=cache_groups,
    )


def running_worker(target: Target, launch: Launch) -> Worker:
    """A start that failed is not tried again for each check that shares it."""
    if launch not in target._started:
        try:
            target._started[launch] = _start(target, launch)
        except Unsupported:
            raise
        except Exception as error:
            target._started[launch] = error
    worker = target._started[launch]
    if isinstance(worker, Exception):
        causes = "".join(f"\n{warning}" for warning in target._warnings[:3])
        raise AssertionError(f"the engine did not start: {worker!r}{causes}") from worker
    return worker


def warm_up_warnings(target: Target) -> list[str]:
    """The buckets that the last start had to cut, drop or add, each with its cause."""
    return target._warnings


def _start(target: Target, launch: Launch) -> Worker:
    target._warnings = []
    features = ["deterministic"] * launch.deterministic
    features += ["sliding_window"] * any(launch.model.windows)
    features += ["lora"] * bool(launch.adapter_rank)
    features += ["host_cache"] * launch.host_cache
    backend = open_backend(target, *features, dtype=launch.dtype)
    dtype, block_size = launch.dtype or dtype_name(backend.dtypes[0]), backend.block_sizes[0]
    target.close()

    folder = target._cleanup.enter_context(TemporaryDirectory(prefix="ferrule-conformance-"))
    launch.model.save(Path(folder))
    max_seq_blocks = max(256 // block_size, 4)
    config = WorkerConfig(
        source=ModelSource(folder),
        device=target.device,
        options=Options(
            enforce_eager=launch.enforce_eager,
            deterministic=launch.deterministic,
            memory_utilization=_MEMORY_UTILIZATION,
            backend_options=target.backend_options,
            num_adapter_slots=NUM_ADAPTER_SLOTS if launch.adapter_rank else 0,
            max_adapter_rank=launch.adapter_rank or Options.max_adapter_rank,
        ),
        dtype=dtype,
        max_model_len=max_seq_blocks * block_size - 3,
        max_num_seqs=MAX_NUM_SEQS,
        max_num_batched_tokens=128,
        max_logprobs=-1,
        num_blocks=None if launch.profiles_memory else 8 * max_seq_blocks + 2 * MAX_NUM_SEQS,
        host_cache_bytes=2**25 * launch.host_cache,
        show_progress=False,
    )
    with _collecting(warm_up.logger, target._warnings):
        worker = Worker(config)
    target._cleanup.callback(worker.close)
    return worker


@contextmanager
def _collecting(logger: logging.Logger, warnings: list[str]) -> Iterator[None]:
    handler, level = BufferingHandler(capacity=1 << 30), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        warnings += [record.getMessage() for record in handler.buffer]
