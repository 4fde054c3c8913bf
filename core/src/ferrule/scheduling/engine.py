"""The step loop: schedule ahead of the device, then take in the oldest result."""

import itertools
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import cast

from ferrule.backend.shapes import Shape
from ferrule.worker.protocol import DeferringExecutor, Executor, Step, StepResult, WorkerInfo

from .bias import update_logit_masks
from .builder import PendingStep, has_bucket
from .grammar.matchers import Matchers
from .request import Request, Stats, Update
from .results import confirm
from .scheduler import Scheduler
from .sequences import RequestState
from .speculation import thrifty
from .speculation.speculator import Speculation
from .token_rules import TokenRules

# How long a step with nothing to run waits for a grammar, before new requests get a turn.
_GRAMMAR_POLL_SECONDS = 0.002


class Engine:
    """Not thread-safe: one thread adds, aborts and steps."""

    def __init__(
        self,
        executor: Executor,
        *,
        seed: int = 0,
        prefix_caching: bool = True,
        chunked_prefill: bool = True,
        waits_for_grammars: bool = False,
        default_drafts: bool = False,
    ) -> None:
        """`default_drafts` are made if the worker knows their cost, until `speculate` is called."""
        self.info = executor.info
        self._executor = executor
        self.is_held = False
        """Requests may come and go, but no step runs."""
        self._random = random.Random(seed)
        self._arrivals = itertools.count()
        self._stats = Stats()
        self._policy = {"prefix_caching": prefix_caching, "chunked_prefill": chunked_prefill}
        if default_drafts and self.info.draft_cost:
            self._policy["default_drafts"] = True
            self._stats.num_accepted_by_position = (0,) * thrifty.MAX_TOKENS
        self._matchers = Matchers(waits=waits_for_grammars)
        self._speculation: Speculation | None = None
        self._scheduler = self._new_scheduler()
        self._in_flight: deque[tuple[PendingStep, Callable[[], StepResult]]] = deque()

    @property
    def executor(self) -> Executor:
        return self._executor

    @property
    def has_unfinished(self) -> bool:
        return bool(self._scheduler.requests)

    def speculate(self, speculation: Speculation) -> None:
        """It drops all requests. The proposer will be closed with the engine."""
        if self.info.num_state_slots and speculation.max_tokens >= self.info.max_replay_len:
            raise ValueError(
                f"recurrent layers take drafts of {speculation.max_tokens} tokens only in a worker "
                "started with `drafting` for as many"
            )
        self._speculation = speculation
        self._stats.num_accepted_by_position = (0,) * speculation.max_tokens
        self.clear()

    def check(self, request: Request) -> int:
        return check_fit(request, self.info)

    def add(self, request: Request, rules: TokenRules | None = None) -> None:
        """`rules` are those of its lists, if the caller has them already."""
        if request.vocabulary:
            self._matchers.vocabulary = request.vocabulary
        max_len = self.check(request)
        if request.request_id in self._scheduler.requests:
            raise ValueError(f"request id {request.request_id!r} is in use; pass a new one")
        seed = self._random.getrandbits(64) if request.seed is None else request.seed
        rules = rules or self._rules_for(request)
        self._scheduler.add(RequestState(request, rules, next(self._arrivals), seed, max_len))

    def abort(self, request_id: str, index: int | None = None) -> None:
        """End a request, or one sample that has had an update. Unknown ones are ignored."""
        if state := self._scheduler.requests.get(request_id):
            for each in list(state.sequences) if index is None else [index]:
                if sequence := state.sequences.get(each):
                    self._scheduler.finish(sequence)

    def step(self) -> list[Update]:
        """If this raises, an interrupt included, it drops all requests and can be used again."""
        try:
            return [] if self.is_held else self._step()
        except BaseException:
            self.clear()
            raise

    def clear(self) -> None:
        """Drop all requests and cached blocks, whatever state an interrupt has left them in."""
        self._scheduler = self._new_scheduler()
        self._matchers.close()
        self._drain()
        if self._speculation:
            self._speculation.proposer.forget()

    def preempt_all(self) -> None:
        """Leave the device idle. A token in flight is dropped, and will be sampled again."""
        self._scheduler.preempt_all()
        while self._in_flight:
            self._confirm()

    def restart(self) -> None:
        """Forget all that was computed. Requests keep their tokens, and are computed again."""
        self.preempt_all()
        scheduler = self._new_scheduler()
        scheduler.take_over(self._scheduler)
        self._scheduler = scheduler
        if self._speculation:
            self._speculation.proposer.forget()

    def reset_prefix_cache(self) -> bool:
        """Forget all cached blocks. Refused, with False, while any request is unfinished."""
        if not self.has_unfinished:
            self._scheduler.blocks.forget()
            if self._scheduler.states:
                self._scheduler.states.pool.forget()
            if self._speculation:
                self._speculation.proposer.forget()
        return not self.has_unfinished

    def stats(self) -> Stats:
        scheduler = self._scheduler
        num_running = len(
            {sequence.request_state for sequence in scheduler.batch.sequences.values()}
        )
        num_free = (
            scheduler.split.num_spare_blocks if scheduler.split else scheduler.blocks.num_free
        )
        return replace(
            self._stats,
            num_running=num_running,
            num_waiting=len(scheduler.requests) - num_running,
            num_used_blocks=self.info.num_blocks - num_free,
            num_used_host_pages=len(scheduler.blocks.host or ()),
            num_late_compilations=self._executor.num_late_compilations(),
        )

    def close(self) -> None:
        self._matchers.close()
        self._drain()
        self._executor.close()
        if self._speculation:
            self._speculation.proposer.close()

    def _rules_for(self, request: Request) -> TokenRules:
        """Prompts that share their lists come one after another."""
        newest = next(reversed(self._scheduler.requests.values()), None)
        if newest and newest.rules.are_those_of(request):
            return newest.rules
        return TokenRules(request, self.info.vocab_size)

    def _new_scheduler(self) -> Scheduler:
        execute, speculation = self._executor.execute, self._speculation
        return Scheduler(
            self.info, self._stats, self._matchers, execute, speculation, **self._policy
        )

    def _step(self) -> list[Update]:
        while len(self._in_flight) <= self.info.overlap and (work := self._schedule()):
            step, pending = work
            if pending.deferred_rows:
                return self._defer_sampling(step, pending)
            self._in_flight.append((pending, self._executor.execute(step)))
        if not self._in_flight:
            if self._scheduler.compiling:
                self._matchers.poll(_GRAMMAR_POLL_SECONDS)
            elif self.has_unfinished:
                raise RuntimeError("requests are waiting and none can run: a bug in Ferrule")
            return []
        return self._confirm()

    def _schedule(self) -> tuple[Step, PendingStep] | None:
        if self._in_flight and (newest := self._in_flight[-1][0]).draft_lens:
            self._scheduler.run_ahead(newest.bucket)
            self._follow_up()
        return self._scheduler.schedule()

    def _follow_up(self) -> None:
        while self._scheduler.follow_ups:
            self._executor.execute(self._scheduler.follow_ups.pop(0))

    def _defer_sampling(self, step: Step, pending: PendingStep) -> list[Update]:
        """The model runs while the host waits for the last tokens and works out their masks."""
        sample = cast(DeferringExecutor, self._executor).defer(step)
        updates, batch = self._confirm() if self._in_flight else [], self._scheduler.batch
        due = [row for row in pending.deferred_rows if row in batch.sequences]
        self._in_flight.append((pending, sample(update_logit_masks(batch, due, self._matchers))))
        return updates

    def _confirm(self) -> list[Update]:
        pending, wait = self._in_flight.popleft()
        if pending.collect_guesses:
            pending.collect_guesses()
        updates = confirm(self._scheduler, self._stats, pending, wait())
        self._follow_up()
        return updates

    def _drain(self) -> None:
        while self._in_flight:
            _, wait = self._in_flight.popleft()
            with suppress(Exception):  # nobody is left to tell
                wait()


def check_fit(request: Request, info: WorkerInfo) -> int:
    """The most tokens that a sample may come to, prompt included. Raises if it cannot fit."""
    prompt_len = len(request.prompt_ids)
    if not prompt_len:
        raise ValueError("the prompt is empty; it needs at least one token")
    if prompt_len >= info.max_model_len:
        raise ValueError(
            f"the prompt has {prompt_len} tokens and max_model_len={info.max_model_len} must "
            "hold it and one more; shorten the prompt or raise max_model_len"
        )
    num_slots = info.num_blocks * info.block_size
    max_tokens = request.max_tokens or max(num_slots + 1 - prompt_len, 1)
    max_len = min(prompt_len + max_tokens, info.max_model_len)
    if max_len - 1 > num_slots:  # the last token is never computed
        raise ValueError(
            f"{prompt_len} prompt tokens and {max_len - prompt_len} new ones cannot fit the "
            f"KV cache, which holds {num_slots} tokens; shorten the prompt, lower max_tokens, "
            "or enlarge the cache (gpu_memory_utilization, kv_cache_memory_bytes or "
            "num_gpu_blocks_override)"
        )
    if info.keeps_images_whole and request.images:
        _check_images_fit(request, info)
    return max_len


def _check_images_fit(request: Request, info: WorkerInfo) -> None:
    """Each must go through the model in one step, or it would wait for ever."""
    size = max(int(image.positions[-1] - image.positions[0]) + 1 for image in request.images)
    problem = f"an image has {size} tokens, which this model takes in one step, and "
    if size > (limit := info.limits.max_num_tokens):
        raise ValueError(f"{problem}max_num_batched_tokens is {limit}; raise it")
    if request.prompt_logprobs is not None and size > (limit := info.limits.max_num_seqs):
        raise ValueError(
            f"{problem}a step scores at most {limit}; raise max_num_seqs to {size}, or leave "
            "prompt_logprobs out"
        )
    num_blocks = -(-len(request.prompt_ids) // info.block_size)
    num_logits = 1 if request.prompt_logprobs is None else size
    if not has_bucket(info, Shape(size, num_logits, size, num_blocks, num_blocks)):
        raise ValueError(f"{problem}no bucket of the backend holds so many; use another device")
