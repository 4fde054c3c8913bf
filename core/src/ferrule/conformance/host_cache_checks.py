"""Blocks that go to host memory and come back, through `Transfers.host_pages`."""

from collections.abc import Iterator

import numpy as np

from .check import Check, make_check, require
from .driver import complete, new_engine
from .engine_checks import compare, tolerance
from .reference import ReferenceModel
from .scenarios import Traffic
from .target import Launch, Target, running_worker
from .tiny_models import MODELS


def _round_trip(target: Target, launch: Launch) -> None:
    """Prompts take turns in a cache that holds only one, beside a decode. A copy that is late,
    or that misses some of a block's bytes, shows in the logprobs."""
    worker, reference = running_worker(target, launch), ReferenceModel(launch.model)
    traffic, size = Traffic(worker, "host cache"), worker.info.block_size
    engine, limit = new_engine(worker, num_blocks=7), tolerance(launch.model, worker.info.dtype)
    prompts = [traffic.prompt(3 * size + 1) for _ in range(4)]
    for prompt in prompts:
        complete(engine, [traffic.request(prompt, 1)])
    for prompt in prompts:
        longer = np.concatenate((prompt, traffic.prompt(2)))
        *_, last = completions = complete(
            engine, [traffic.request(2, 6), traffic.request(longer, 3)]
        )
        require(last.num_cached_tokens == 3 * size, "a prompt was computed again")
        for completion in completions:
            compare(completion, reference.logprobs(completion.input_ids).numpy(), limit, "float64")
    require(engine.stats().num_restored_tokens >= 4 * size, "too few blocks left the device")
    num_late = worker.num_late_compilations()
    require(not num_late, f"num_compilations() grew by {num_late} after warm-up")


def checks() -> Iterator[Check]:
    model = next(model for model in MODELS if len(set(model.windows)) > 1)
    yield make_check(
        "host-cache/round-trip", "host-cache", _round_trip, Launch(model, host_cache=True)
    )
