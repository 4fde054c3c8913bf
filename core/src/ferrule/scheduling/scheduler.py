"""Who runs in the next step: continuous batching, chunked prefill and preemption.

A step takes one token from every sequence that is decoding, then fills what is left of the token
budget with prompts. A sequence gets the blocks for all its known tokens when it is admitted, so
only decodes ever need more. When they find none, the youngest sequence gives its blocks up and
is computed again later. The eldest never yields and always fits, so every request ends.
"""

import time
from collections.abc import Callable
from operator import attrgetter, eq

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints
from ferrule.backend.shapes import Shape
from ferrule.worker.protocol import SLOTS_PER_SEQ, Step, WorkerInfo

from .adapter_slots import AdapterSlots
from .builder import PendingStep, StepBuilder
from .cache.block_manager import BlockHashes, BlockManager, Prefix
from .cache.elastic_split import ElasticSplit
from .cache.state_slots import Snapshots, StateSlots
from .grammar.matchers import Matchers
from .request import Stats
from .sequences import RequestState, RunningBatch, Sequence
from .speculation.policy import DraftPolicy
from .speculation.replay import accept_steps, replay_steps
from .speculation.speculator import Speculation, Speculator
from .speculation.thrifty import Thrifty
from .waiting import WaitingQueue

_MAX_COMPILING = 256  # so that a long queue holds no compiled grammars
# Samples that share a grammar each copy it and get their first mask in turn, while the step waits.
_MAX_SHARED_PER_STEP = 16
# The next turn may not repeat a prompt's last tokens: templates drop the opening of old reasoning.
_REWRITTEN_TOKENS = 8


class Scheduler:
    def __init__(
        self,
        info: WorkerInfo,
        stats: Stats,
        matchers: Matchers,
        execute: Callable[[Step], object],
        speculation: Speculation | None = None,
        *,
        prefix_caching: bool,
        chunked_prefill: bool,
        default_drafts: bool = False,
    ) -> None:
        self.requests: dict[str, RequestState] = {}
        self.batch = RunningBatch(info)
        self.blocks = BlockManager(info)
        self.states: StateSlots | None = None
        if info.num_state_slots:
            self.states = StateSlots(info, follows_output=prefix_caching)
        # Prompts that are computed once for all their samples:
        self._pins: dict[RequestState, Prefix] = {}
        self.split: ElasticSplit | None = None
        if self.states and info.blocks_per_slot:
            self.split = ElasticSplit(info, self.blocks, self.states, self._pins.values(), execute)
        self.speculator: DraftPolicy | None = None
        if speculation:
            self.speculator = Speculator(speculation, info, self.batch, self.blocks, self.states)
        elif default_drafts:
            self.speculator = Thrifty(info, self.batch, self.blocks, self.states)
        self.follow_ups: list[Step] = []
        """Steps that follow a draft. They must run before the next step is scheduled."""
        self._info, self._stats, self._matchers = info, stats, matchers
        self._lookahead = int(info.has_drafter)
        self._prefix_caching, self._chunked_prefill = prefix_caching, chunked_prefill
        self._waiting = WaitingQueue()
        # Out of the queue until their grammars are ready, or may begin to compile:
        self.compiling: set[Sequence] = set()
        self._uncompiled = WaitingQueue()
        num_slots = info.num_adapter_slots
        self._adapters = AdapterSlots(num_slots, self.requests) if num_slots else None
        self._stale_histories: set[int] = set()  # rows
        self._prompts_go_alone = False
        self._may_overtake = True

    def add(self, state: RequestState) -> None:
        self.requests[state.request.request_id] = state
        self._make_sample(state, self._new_hashes(state, self._is_long(state.prompt_len)))

    def finish(self, sequence: Sequence, *, has_failed: bool = False) -> None:
        """End one sample, running or waiting. What is in flight for it will be ignored."""
        state = sequence.request_state
        if sequence.row is not None:
            if self.speculator and not has_failed:
                self.speculator.note_end(sequence.row)
            self._vacate(sequence.row, has_failed=has_failed)
        else:
            for place in (self._waiting, self.compiling, self._uncompiled, self._adapters):
                if place:
                    place.discard(sequence)
        del state.sequences[sequence.index]
        if state.has_begun_compiling:
            self._matchers.release(state.arrival, sequence.index, is_last=not state.sequences)
        if not state.sequences:
            del self.requests[state.request.request_id]
            self._unpin(state)

    def preempt_all(self) -> None:
        for sequence in list(self.batch.sequences.values()):
            self._requeue(sequence)

    def take_over(self, old: "Scheduler") -> None:
        """Queue the requests of one that runs none. Nothing that it has cached comes along."""
        self.requests.update(old.requests)
        self.compiling = old.compiling
        for state in self.requests.values():
            for sequence in state.sequences.values():
                if not sequence.index and not sequence.num_reported:
                    state.prompt_logprobs.clear()
                if sequence not in self.compiling:
                    self._waiting.push(sequence)

    def schedule(self) -> tuple[Step, PendingStep] | None:
        """The next step, or None if nothing can run until a result or a grammar comes back."""
        if self.speculator and self.speculator.must_wait():
            return None
        if self.compiling or self._uncompiled:
            self._requeue_compiled()
        if self._info.rope_switch:
            self._requeue_crossers()
        if self._adapters:
            for sequence in self._adapters.begin_step(is_idle=not self.batch.sequences):
                self._waiting.push(sequence)
        if self.blocks.has_windows:
            fewest = self.batch.num_computed - self.batch.max_lags
            self.blocks.drop_unseen(fewest // self._info.block_size)
        if self.split and self.requests:
            self.split.begin_step(len(self.batch.sequences), is_calm=not self._waiting)
        step = StepBuilder(self._info, self.batch)
        if self._prompts_go_alone:
            self._prompts_go_alone = False
            self._add_prompts(step, may_admit=True)
        if not step:
            num_preemptions = self._stats.num_preemptions
            step.add_decodes(self._grow_decodes())
            self._add_prompts(step, may_admit=self._stats.num_preemptions == num_preemptions)
        if not step:
            return None
        if self.speculator:
            self.speculator.extend(step)
            step.admissions += map(self.batch.readmission, self._stale_histories)
            self._stale_histories.clear()
        if self._adapters:
            step.adapter_writes = self._adapters.take_writes()
        self._stats.num_steps += 1
        self._stats.num_computed_tokens += step.shape.num_tokens
        return step.commit(self.blocks, self.states, self._matchers)

    def run_ahead(self, bucket: Shape) -> None:
        """Let the next step follow the drafts in flight, if it may. They are in `bucket`."""
        batch = self.batch
        if not (self.speculator and batch.loans and self.speculator.overlaps()):
            return
        # Lags are of one step, and nobody should be preempted for tokens that may not come.
        if not batch.max_lags.any() and self.blocks.num_free >= len(batch.sequences):
            self.follow_ups += accept_steps(self._info, batch, self.states, bucket)
            for row in list(batch.loans):
                batch.assume_draft(row)

    def settle_drafts(self, kept: dict[int, int], bucket: Shape) -> None:
        """So many tokens have come of the drafts of a step in `bucket`, by row."""
        if self.states and not self.batch.max_lags.any():
            self.follow_ups += replay_steps(self._info, self.batch, self.states, bucket, kept)
        for row, num_kept in kept.items():
            self._settle_draft(row, num_kept)

    def undo_draft(self, row: int) -> None:
        """A wrong guess may have spoilt its whole chunk, so plain steps must decide."""
        self.batch.sequences[row].may_draft = False
        self._requeue(self.batch.sequences[row])

    def _settle_draft(self, row: int, num_kept: int) -> None:
        """The blocks of its other tokens go back."""
        batch = self.batch
        if self.states:
            self.states.settle_snapshot(row, int(batch.num_tokens[row]) + num_kept - 1)
        batch.settle_draft(row, num_kept)
        if num_kept != 1 and batch.sequences[row].request.settings.has_penalties:
            self._stale_histories.add(row)
        num_due = batch.num_tokens[row] + batch.num_pending[row] + len(batch.loans.get(row, ()))
        self.blocks.shrink(row, -(-int(num_due) // self._info.block_size))

    def _requeue_compiled(self) -> None:
        self._matchers.poll(0)
        ready = (
            s for s in self.compiling if not self._matchers.is_compiling(s.request_state.arrival)
        )
        num_shared = 0
        for sequence in sorted(ready, key=attrgetter("sort_key")):
            grammar = sequence.request.grammar
            assert grammar
            num_shared += grammar.is_shared
            if not grammar.is_shared or num_shared <= _MAX_SHARED_PER_STEP:
                self.compiling.remove(sequence)
                self._waiting.push(sequence)
        for _ in range(min(_MAX_COMPILING - len(self.compiling), len(self._uncompiled))):
            self._waiting.push(self._uncompiled.pop())

    def _requeue_crossers(self) -> None:
        """A sequence that has outgrown the short rotary angles is computed again, with the long."""
        batch = self.batch
        for row in np.flatnonzero(
            (batch.num_tokens == batch.max_len) & (batch.max_len > 0)
        ).tolist():
            self._requeue(batch.sequences[row])

    def _grow_decodes(self) -> NDArray[np.intp]:
        """The rows that have one token to compute, each with a slot for it.

        In a pipeline a step takes its share of them, so that each stage has a step to work on.
        """
        while True:
            most = -(-len(self.batch.sequences) // self._info.num_stages)
            rows = np.flatnonzero(self.batch.num_uncomputed() == 1)[:most]
            capacity = self.blocks.num_blocks[rows] * self._info.block_size
            full = rows[self.batch.num_computed[rows] == capacity]
            if len(full) <= self.blocks.num_free:
                if len(full):
                    self.blocks.grow(full)
                return rows
            if self.split and self.split.free_blocks():
                continue
            if len(self.batch.sequences) > 1:
                self._requeue(max(self.batch.sequences.values(), key=attrgetter("sort_key")))
                self._stats.num_preemptions += 1
            else:
                self._unpin_youngest()

    def _add_prompts(self, step: StepBuilder, *, may_admit: bool) -> None:
        """Prompts go in order, so a newcomer finds the earlier ones computed and shares blocks.

        But one that is too long for this step lets short ones have half of it, if it has moved on
        since it last did so.
        """
        for row in np.flatnonzero(self.batch.num_uncomputed() > 1).tolist():
            start, stop = int(self.batch.num_computed[row]), int(self.batch.num_tokens[row])
            if may_admit and stop - start > step.num_spare_tokens and self._may_overtake:
                self._may_overtake = False
                self._admit(step, leaving=(step.num_spare_tokens + 1) // 2)
            stop = self.states.chunk_end(row, stop) if self.states else stop
            if count := self._chunk_len(step, self.batch.sequences[row], start, stop):
                self._add_chunk(step, row, start, start + count)
            if start + count < stop:
                return
        if may_admit:
            self._admit(step, leaving=0)

    def _admit(self, step: StepBuilder, *, leaving: int) -> None:
        while self._waiting and self.batch.has_room and step.num_spare_tokens > leaving:
            sequence = self._waiting.first()
            state = sequence.request_state
            if state.request.grammar and not state.has_begun_compiling:
                if len(self.compiling) == _MAX_COMPILING:
                    self._uncompiled.push(self._waiting.pop())
                    continue
                self._matchers.compile(state.arrival, state.request.grammar)
                state.has_begun_compiling = True
                self.compiling.add(self._waiting.pop())
            elif self._adapters and self._adapters.parks(sequence):
                self._waiting.pop()
            elif not self._try_admit(step, sequence, leaving):
                return

    def _try_admit(self, step: StepBuilder, sequence: Sequence, leaving: int) -> bool:
        """Whether the head of the queue was admitted, and this step takes all that it may.

        That is all its tokens, or those up to a snapshot. To leave some of the step's tokens to
        another, it must fit whole.
        """
        if self.states and not (self.states.has_room or self.split):
            return False
        state, num_tokens = sequence.request_state, len(sequence.token_ids)
        num_blocks = -(-num_tokens // self._info.block_size)
        # A block to spare for each running sequence, or it would soon be preempted again.
        headroom = len(self.batch.sequences)
        while True:
            matched = self._prefix(sequence)
            prefix = self._up_to_snapshot(sequence, matched) if self.states else matched
            has_slots = not self.states or self.states.has_room
            if has_slots and self.blocks.can_assign(prefix, num_blocks + headroom):
                break
            if self.split and self.split.make_room(
                prefix, sequence.prefix_hashes(prefix.shape[1]), num_blocks + headroom, headroom
            ):
                continue
            if self.batch.sequences:
                return False
            self._unpin_youngest()
        if self.blocks.host is not None and not self._restore(
            sequence, prefix, bool(step or leaving)
        ):
            return False
        start = prefix.shape[1] * self._info.block_size
        if leaving and num_tokens - start > step.num_spare_tokens - leaving:
            return False
        snapshots = self._snapshots(sequence, prefix, matched) if self.states else {}
        if snapshots is None:
            return False
        stop = next(iter(snapshots), num_tokens)
        count = self._chunk_len(step, sequence, start, stop)
        may_split = not leaving and (self._chunked_prefill or not step)
        if not count or (start + count < stop and not may_split):
            return False

        self._waiting.pop()
        row = self.batch.add(sequence, start)
        if self._adapters:
            self.batch.adapter_slots[row] = self._adapters.enter(sequence)
        self.blocks.assign(row, prefix, num_blocks)
        if self.states:
            self.states.assign(row, sequence.prefix_hashes(prefix.shape[1]), snapshots, num_tokens)
        sequence.num_published_blocks = prefix.shape[1]
        step.admissions.append(self.batch.admission(row, row))
        if not state.scheduled_at:
            state.scheduled_at, state.num_cached_tokens = time.monotonic(), start
            self._stats.num_prompt_tokens += state.prompt_len
            self._stats.num_cached_tokens += start
        self._add_chunk(step, row, start, start + count)
        if sequence.index + 1 == state.num_made < state.request.n:
            self._make_sample(state, sequence.hashes.fork(self._num_shareable(state.prompt_len)))
        if self.split:
            self.split.regain_slots(SLOTS_PER_SEQ, headroom + 1)
        return start + count == stop

    def _up_to_snapshot(self, sequence: Sequence, prefix: Prefix) -> Prefix:
        """The longest start of a prefix at whose end the recurrent state is known."""
        assert self.states
        hashes = sequence.prefix_hashes(prefix.shape[1])
        while (count := self.states.match(hashes[: prefix.shape[1]])) < prefix.shape[1]:
            prefix = self.blocks.usable(prefix[:, :count])
        return prefix

    def _snapshots(self, sequence: Sequence, prefix: Prefix, matched: Prefix) -> Snapshots | None:
        """Those that it should take, or None if it had better wait for one that another takes.

        Where more blocks matched than have a state, two prompts have parted, and a third may too.
        The next in the queue need not be third: where it will part is known already.
        """
        assert self.states
        request, size, num_hit = sequence.request, self._info.block_size, prefix.shape[1]
        hashes = sequence.prefix_hashes(self._num_shareable(len(sequence.token_ids)))
        may_share = (self._prefix_caching or sequence.index) and not sequence.unscored
        if may_share and self.states.will_have(hashes[num_hit:]):
            return None
        prompt_end = (len(request.prompt_ids) - _REWRITTEN_TOKENS) // size
        if self._prefix_caching:
            system_end = max(request.num_system_tokens - self._lookahead, 0) // size
            parting = self._shared_with_next(hashes[:prompt_end])
            wanted = [system_end, matched.shape[1], parting, prompt_end]
        else:  # for the samples that follow
            wanted = [prompt_end] * (sequence.index + 1 < request.n)
        return self.states.plan(hashes, num_hit, wanted)

    def _shared_with_next(self, hashes: list[bytes]) -> int:
        """How many of these blocks the second in the queue begins with."""
        if not (other := self._waiting.second()):
            return 0
        count = min(len(hashes), self._num_shareable(len(other.token_ids)))
        return sum(map(eq, hashes, other.prefix_hashes(count)))  # each hashes all before it

    def _restore(self, sequence: Sequence, prefix: Prefix, can_wait: bool) -> bool:
        """Bring back what the host tier has of a prefix. Whether the sequence should begin now.

        While others have work, it waits for the blocks and the state to load beside their steps.
        """
        hashes = sequence.prefix_hashes(prefix.shape[1])
        self._stats.num_restored_tokens += (
            self.blocks.restore(prefix, hashes) * self._info.block_size
        )
        if self.states:
            self._stats.num_restored_snapshots += self.states.restore(hashes)
            if can_wait and self.states.is_loading(hashes):
                return False
        return not (can_wait and self.blocks.is_loading(prefix))

    def _chunk_len(self, step: StepBuilder, sequence: Sequence, start: int, stop: int) -> int:
        """Where buckets leave a prompt little room beside decodes, the two take turns."""
        count = self._room(step, sequence, start, stop)
        if count < stop - start and step.has_only_decodes:
            alone = self._room(StepBuilder(self._info, self.batch), sequence, start, stop)
            if 2 * count < min(alone, step.num_spare_tokens):
                self._prompts_go_alone = True
                return 0
        return count

    def _room(self, step: StepBuilder, sequence: Sequence, start: int, stop: int) -> int:
        count = step.room_for(start, stop, sequence.unscored)
        for image in sequence.request.images if self._info.keeps_images_whole else ():
            if image.positions[0] < start + count <= image.positions[-1]:
                return max(int(image.positions[0]) - start, 0)
        return count

    def _add_chunk(self, step: StepBuilder, row: int, start: int, stop: int) -> None:
        sequence, token_ids = self.batch.sequences[row], self.batch.tokens(row)
        state = sequence.request_state
        step.add_chunk(row, start, stop, sequence.unscored)
        self._publish(row, self._computed_ids(row, min(stop, len(token_ids) - 1)))
        is_prompt_ready = stop >= state.prompt_len - 1 and self._is_like_prompt(sequence)
        if state.request.n > 1 and state not in self._pins and is_prompt_ready:
            pin = self.blocks.tables[:, row, : self._num_shareable(state.prompt_len)].copy()
            self.blocks.hold(pin)
            self._pins[state] = pin
        self._may_overtake |= stop < len(token_ids)

    def _prefix(self, sequence: Sequence) -> Prefix:
        """The blocks that it need not compute. Scored positions must be computed for logits."""
        limit = self._num_shareable(len(sequence.token_ids))
        if unscored := sequence.unscored:
            limit = min(limit, unscored.start // self._info.block_size)
        pin = self.blocks.tables[:, 0, :0]
        if sequence.request_state in self._pins and self._is_like_prompt(sequence):
            pin = self.blocks.usable(self._pins[sequence.request_state][:, :limit])
        if not self._prefix_caching or pin.shape[1] == limit:
            return pin
        cached = self.blocks.find(sequence.prefix_hashes(limit))
        return cached if cached.shape[1] > pin.shape[1] else pin

    def _is_long(self, num_tokens: int) -> bool:
        return num_tokens > (self._info.rope_switch or num_tokens)

    def _is_like_prompt(self, sequence: Sequence) -> bool:
        """Whether its prompt's blocks are those of a sample that has just begun."""
        return sequence.is_long == self._is_long(sequence.request_state.prompt_len)

    def _new_hashes(self, state: RequestState, is_long: bool) -> BlockHashes:
        request = state.request
        root = request.cache_root, is_long
        return BlockHashes(self._info.block_size, root, request.images, self._lookahead)

    def _num_shareable(self, num_tokens: int) -> int:
        """Whole blocks before the last token, which each sequence computes for its logits."""
        return (num_tokens - 1) // self._info.block_size

    def _computed_ids(self, row: int, num_computed: int) -> Ints:
        """The known tokens that the row's first `num_computed` positions depend on."""
        return self.batch.tokens(row)[: num_computed + self._lookahead]

    def _publish(self, row: int, computed_ids: Ints) -> None:
        sequence = self.batch.sequences[row]
        start, stop = sequence.num_published_blocks, sequence.hashes.num_blocks(computed_ids)
        if self._prefix_caching and start < stop:
            self.blocks.publish(row, start, sequence.hashes.between(computed_ids, start, stop))
            sequence.num_published_blocks = stop

    def _make_sample(self, state: RequestState, hashes: BlockHashes) -> None:
        is_long = self._is_long(state.prompt_len)
        sequence = Sequence(state, state.num_made, state.request.prompt_ids, hashes, is_long)
        state.sequences[sequence.index] = sequence
        state.num_made += 1
        self._waiting.push(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        """A token in flight is lost, and sampled again: the noise depends only on the position."""
        assert sequence.row is not None
        sequence.token_ids = self.batch.tokens(sequence.row).copy()
        self._vacate(sequence.row)
        if self._is_long(len(sequence.token_ids)) and not sequence.is_long:
            sequence.is_long, sequence.hashes = True, self._new_hashes(sequence.request_state, True)
        self._waiting.push(sequence)

    def _vacate(self, row: int, *, has_failed: bool = False) -> None:
        """Generated blocks are hashed only here, which keeps that work out of decode steps."""
        if has_failed:  # 0 * NaN is NaN, so a bad token can spoil those before it in its chunk
            self.blocks.withdraw(row)
        else:
            self._publish(row, self._computed_ids(row, self.batch.num_computed[row]))
        if self.states:
            self._leave_states(row, has_failed)
        if self._adapters:
            self._adapters.leave(int(self.batch.adapter_slots[row]))
        self._stale_histories.discard(row)
        self.blocks.free(row)
        self.batch.remove(row)

    def _leave_states(self, row: int, has_failed: bool) -> None:
        assert self.states
        hashes = self.batch.sequences[row].hashes
        computed_ids = self._computed_ids(row, self.batch.num_computed[row])
        if has_failed:
            self.states.withdraw(hashes.between(computed_ids, 0, hashes.num_blocks(computed_ids)))
        else:
            self.states.publish(row, hashes, computed_ids)
        self.states.free(row)

    def _unpin(self, state: RequestState) -> None:
        if (pin := self._pins.pop(state, None)) is not None:
            self.blocks.release(pin)

    def _unpin_youngest(self) -> None:
        """The last resort of a sequence that has the cache to itself, and still no room."""
        self._unpin(max(self._pins, key=lambda state: (state.request.priority, state.arrival)))
