"""Whole models through the real engine: lowering, graphs, transfers and memory together."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.worker.protocol import Executor, SamplerSettings
from ferrule.worker.sampling_rows import noise_keys

from .check import DTYPES, Check, make_check, require
from .driver import Completion, complete, new_engine
from .reference import ReferenceModel
from .reference_sampling import Draw, allowed_tokens
from .scenarios import SCENARIOS, Traffic, alone, batched
from .target import Launch, Target, running_worker, warm_up_warnings
from .tiny_models import LLAMA, MODELS, TinyModel

Scenario = Callable[[Executor], list[Completion]]


@cache
def tolerance(model: TinyModel, dtype: str) -> float:
    """Three times the worst logprob error of plain PyTorch in that dtype, and at least 2e-4."""
    token_ids = np.random.default_rng(0).integers(model.vocab_size, size=256).tolist()
    rounded = ReferenceModel(model, getattr(torch, dtype)).logprobs(token_ids)
    return max(3 * float((rounded - ReferenceModel(model).logprobs(token_ids)).abs().max()), 2e-4)


def compare(
    completion: Completion, expected: NDArray[np.floating], limit: float, source: str
) -> None:
    """`expected` has a row for every input token, and the completion has the last few."""
    first = len(expected) - len(completion.rows)
    errors = np.abs(np.stack(completion.rows) - expected[first:]).max(axis=1)
    if len(wrong := np.flatnonzero(~(errors <= limit))):
        position, prompt_len = first + wrong[0], len(completion.request.prompt_ids)
        phase = "in the prompt" if position < prompt_len else f"decode {position - prompt_len + 1}"
        raise AssertionError(
            f"logprobs differ from {source} by {errors[wrong[0]]:.2g} (tolerance {limit:.2g}), "
            f"first at position {position} ({phase})\n{len(wrong)} of {len(errors)} rows are wrong "
            f"in request {completion.request.request_id}, sample {completion.index}: {prompt_len} "
            f"prompt tokens, {completion.num_cached_tokens} of them cached"
        )


def _matches_reference(target: Target, launch: Launch, scenario: Scenario) -> None:
    """If the attention and sampler checks pass, suspect `lower`, or a graph with stale inputs."""
    worker, reference = running_worker(target, launch), ReferenceModel(launch.model)
    limit = tolerance(launch.model, worker.info.dtype)
    for completion in scenario(worker):
        expected = reference.logprobs(completion.input_ids).numpy()
        compare(completion, expected, limit, f"float64 ({_summary(scenario)})")


def _is_bit_identical(target: Target, launch: Launch, scenario: Scenario) -> None:
    """With `deterministic=True` no sum's order may depend on the step that a token is in."""
    worker, reference = running_worker(target, launch), ReferenceModel(launch.model)
    traffic, info = Traffic(worker, "replay"), worker.info
    limit = tolerance(launch.model, info.dtype)
    for completion in scenario(worker):
        prompt = np.array(completion.input_ids, np.int32)
        compare(completion, reference.logprobs(completion.input_ids).numpy(), limit, "float64")
        request = traffic.request(prompt, 1, prompt_logprobs=info.vocab_size)
        (replay,) = complete(new_engine(worker), [request])
        source = f"the same tokens scored as one lone prompt ({_summary(scenario)})"
        compare(completion, np.stack(replay.rows), 0, source)


def _summary(scenario: Scenario) -> str:
    text = inspect.getdoc(scenario) or ""
    return text[:1].lower() + text[1:].rstrip(".")


def _greedy(target: Target, launch: Launch) -> None:
    """Steps with no logprobs and no noise take the shortest path, and still pick the best token."""
    worker, reference = running_worker(target, launch), ReferenceModel(launch.model)
    traffic, greedy = Traffic(worker, "greedy"), SamplerSettings(temperature=0)
    requests = [traffic.request(length, 6, settings=greedy, logprobs=None) for length in (9, 2, 17)]
    for completion in complete(new_engine(worker), requests):
        rows = reference.logprobs(completion.input_ids)[-6:]
        for count, (row, token) in enumerate(zip(rows, completion.output_ids, strict=True)):
            require(
                row.max() - row[token] <= tolerance(launch.model, worker.info.dtype),
                f"new token {count} is {token}, with logprob {row[token]:.3f}, "
                f"but {row.argmax()} has {row.max():.3f}",
            )


def _sampling(target: Target, launch: Launch) -> None:
    """Inside a step, each row keeps its own seed, settings, bias and history."""
    worker = running_worker(target, launch)
    traffic, few = Traffic(worker, "sampling"), {token: 6.1 + token / 7 for token in range(3)}
    requests = [
        traffic.request(3, 6, settings=SamplerSettings(temperature=0.8, top_k=4)),
        traffic.request(7, 6, settings=SamplerSettings(top_p=0.6, min_p=0.05), n=2),
        traffic.request(1, 6, settings=SamplerSettings(temperature=0), logit_bias=few),
        traffic.request(5, 6, settings=SamplerSettings(frequency_penalty=1.9), logit_bias=few),
    ]
    for completion in complete(new_engine(worker), requests):
        request, output_ids = completion.request, completion.output_ids
        seeds = np.full(len(output_ids), (request.seed or 0) + completion.index, np.uint64)
        positions = np.arange(len(output_ids), dtype=np.int32) + len(request.prompt_ids)
        for count, (key0, key1) in enumerate(noise_keys(seeds, positions).T.tolist()):
            draw = Draw(
                settings=request.settings,
                key=(key0, key1),
                bias=request.logit_bias,
                output_ids=output_ids[:count],
            )
            allowed = allowed_tokens(completion.rows[count].astype(np.float64), draw)
            require(
                output_ids[count] in allowed,
                f"new token {count} is {output_ids[count]}; from the logprobs reported with it, "
                f"the rule gives {allowed[0]}\n{draw}",
            )


def _masks(target: Target, launch: Launch) -> None:
    """Masks follow each row's last token. Suspect `Sampler.set_masks`, or `retains_logits`."""
    worker, reference = running_worker(target, launch), ReferenceModel(launch.model)
    traffic, last = Traffic(worker, "masks"), worker.info.vocab_size - 1
    requests = [
        traffic.request(
            length, 5, allowed_token_ids=frozenset(pair), bad_words=tuple((t, t) for t in pair)
        )
        for length, pair in ((3, (7, last)), (20, (8, 130)))
    ]
    *masked, free = complete(new_engine(worker), [*requests, traffic.request(4, 7)])
    for completion in masked:
        ids, pair = completion.output_ids, completion.request.allowed_token_ids
        require(set(map(frozenset, pairwise(ids))) == {pair}, f"{ids} must take turns of {pair}")
    limit = tolerance(launch.model, worker.info.dtype)
    for completion in (*masked, free):
        compare(completion, reference.logprobs(completion.input_ids).numpy(), limit, "float64")


def _require_every_bucket(target: Target) -> None:
    dropped = [warning for warning in warm_up_warnings(target) if "dropped" in warning]
    require(not dropped, "\n".join(dropped[:3]))


def _warm_up(target: Target, launch: Launch) -> None:
    """Every listed bucket compiles, and with `eager_warm_up` they leave nothing to compile."""
    worker = running_worker(target, launch)
    _require_every_bucket(target)
    batched(worker)  # the rest of the group counts too, if it ran first
    num_late = worker.num_late_compilations()
    require(not num_late, f"num_compilations() grew by {num_late} after warm-up")


def _restart(target: Target) -> None:
    """An engine sized by the `Memory` part keeps every bucket, and starts again as it was."""
    launch, runs = Launch(LLAMA, profiles_memory=True), []
    for _ in range(2):
        _matches_reference(target, launch, alone)
        _require_every_bucket(target)
        runs.append(running_worker(target, launch).info.num_blocks)
        target.close()
    first, second = runs
    require(second >= 0.9 * first, f"the cache had {first} blocks, and {second} after a restart")


def _accuracy_checks(path: str, launch: Launch) -> Iterator[Check]:
    group = path.replace("/", "-")
    for name, scenario in SCENARIOS.items():
        yield make_check(f"{path}/{name}", group, _matches_reference, launch, scenario)
    yield make_check(f"{path}/greedy", group, _greedy, launch)
    yield make_check(f"{path}/sampling", group, _sampling, launch)
    if launch.model is LLAMA:
        yield make_check(f"{path}/masks", group, _masks, launch)
    yield make_check(f"{path}/warm-up", group, _warm_up, launch)


def checks() -> Iterator[Check]:
    for model in MODELS:
        for dtype in DTYPES:
            yield from _accuracy_checks(f"model/{model.model_type}/{dtype}", Launch(model, dtype))
    yield from _accuracy_checks("eager/llama", Launch(LLAMA, enforce_eager=True))
    # Each start-up is dear, so each model takes one dtype, and each dtype one model.
    for model, dtype in zip(MODELS, ("bfloat16", "float32", "float16"), strict=True):
        path = f"deterministic/{model.model_type}/{dtype}"
        launch, group = Launch(model, dtype, deterministic=True), path.replace("/", "-")
        for name, scenario in SCENARIOS.items():
            yield make_check(f"{path}/{name}", group, _is_bit_identical, launch, scenario)
        yield make_check(f"{path}/warm-up", group, _warm_up, launch)
    yield make_check("lifecycle/restart", "lifecycle", _restart)
