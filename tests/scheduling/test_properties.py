"""Random arrivals, aborts and tiny pools against a simulated worker."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from ferrule.backend import Buckets
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request, Stats
from ferrule.scheduling.sequences import RunningBatch
from ferrule.scheduling.speculation.drafter import Drafter
from ferrule.scheduling.speculation.ngram import NgramLookup
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.worker.protocol import Image, SamplerSettings
from tests.speculation.guessing import Oracle, draft_in_full, make_drafts_free
from tests.support.simulator import (
    VOCAB_SIZE,
    Simulator,
    digests,
    expected_tokens,
    make_info,
    state,
)


def random_info(rng):
    info = make_info(
        block_size=rng.choice([1, 2, 4, 8]),
        num_blocks=rng.choice([3, 8, 16, 40]),
        max_model_len=rng.choice([16, 40]),
        max_num_seqs=rng.choice([1, 3, 8]),
        budget=rng.choice([1, 5, 16, 64]),
        windows=rng.choice([(None,), (None,), (3,), (9,), (None, 2), (6, None, 6)]),
        rope_switch=rng.choice([None, None, 7, 20]),
        num_stages=rng.choice([1, 1, 1, 3]),
        overlap=rng.choice([0, 1, 2]),
    )
    info = replace(
        info, defers_sampling=info.overlap == info.num_stages == 1 and info.block_size > 1
    )
    if rng.random() < 0.5:
        return info
    shape = info.limits.shape
    shapes = [shape(1)]  # all that warm-up guarantees
    for _ in range(rng.randrange(6)):
        size, blocks = rng.choice([2, 4, 16]), rng.choice([2, 5, None])
        bucket = shape(*rng.choice([(size, size, 1), (size, 1, size), (size, 3, size)]), blocks)
        shapes.append(bucket._replace(num_blocks=rng.randint(1, bucket.num_blocks)))
    return replace(info, buckets=Buckets(shapes))


def with_room_for_drafts(rng, info):
    budget = max(info.limits.max_num_tokens, rng.choice([4, 16]))
    limits = replace(info.limits, max_num_tokens=budget, max_num_seqs=budget)
    shapes = [*info.buckets.shapes, limits.shape(rng.choice([3, 12]))]
    return replace(info, limits=limits, buckets=Buckets(shapes, eager=info.buckets.eager))


def random_request(rng, request_id, stems):
    def tokens(most):
        return [rng.randrange(VOCAB_SIZE) for _ in range(rng.randint(1, most))]

    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.25 else otherwise

    stem = rng.choice(stems)
    prompt_ids = stem[: rng.randint(1, len(stem))] + sometimes(tokens(6), [])
    pixels, positions = bytes([rng.randrange(2)]), np.array([2, 3, 5, 6, 7], np.int32)
    images = (Image(pixels, positions, (1,), pixels),) if len(prompt_ids) > 7 else ()
    return Request(
        request_id=request_id,
        prompt_ids=np.array(prompt_ids, np.int32),
        num_system_tokens=min(len(prompt_ids) - 1, 8),
        images=sometimes(images, ()),
        settings=SamplerSettings(presence_penalty=float(request_id in "358")),
        n=rng.choice([1, 1, 2, 7]),
        seed=rng.randrange(3),
        max_tokens=rng.choice([1, 3, 12, None]),
        min_tokens=sometimes(3, 0),
        stop_token_ids=frozenset(sometimes(tokens(2), ())),
        allowed_token_ids=sometimes(frozenset(rng.sample(range(VOCAB_SIZE), 6))),
        bad_words=sometimes((tuple(tokens(2)), tuple(tokens(3))), ()),
        logprobs=sometimes(1),
        prompt_logprobs=sometimes(0),
        priority=sometimes(rng.randint(-1, 1), 0),
        cache_salt=sometimes("salt"),
        stream=rng.random() < 0.5,
    )


def next_turn(rng, request, rope_switch):
    reply = expected_tokens(request, 0, len(request.prompt_ids) + 12, rope_switch)
    prompt_ids = np.array([*request.prompt_ids, *reply, rng.randrange(VOCAB_SIZE)], np.int32)
    return replace(request, request_id=f"{request.request_id}+", prompt_ids=prompt_ids)


def random_speculation(rng, info):
    def answer(sequence):
        state = sequence.request_state
        return expected_tokens(state.request, sequence.index, state.max_len, info.rope_switch)

    def garble(guesses):
        guesses = [t if rng.random() < accuracy else rng.randrange(VOCAB_SIZE) for t in guesses]
        return guesses[: rng.choice([None, None, None, 0, 2])]

    accuracy = rng.choice([0.3, 0.8, 1])
    oracle = Oracle(answer, garble, is_cheap=rng.random() < 0.5)
    proposer = NgramLookup(info, 1, 3) if rng.random() < 0.1 else oracle
    return Speculation(proposer, rng.choice([1, 3, 9]))


class BlockAudit:
    """Holds the pools' books against the tables, and each write against the block's history."""

    def __init__(self, engine, simulator):
        self.scheduler, self.info = engine._scheduler, engine.info
        self.pool, self._states = self.scheduler.blocks.pool, simulator._states
        self.num_filled = np.zeros(len(self.pool.ref_counts), int)
        self.pool.allocate = self._blanking(self.pool.allocate, self.num_filled)
        self.pool.restore = self._filling(self.pool.restore)
        self._settle_draft, self.scheduler._settle_draft = self.scheduler._settle_draft, self.rewind
        self._requeue, self.scheduler._requeue = self.scheduler._requeue, self.check_preemption
        simulator.before_step, simulator.after_accept = self.check_writes, self.blank
        simulator.after_handover = self.move

    def move(self, handover):
        self.num_filled[handover.targets] = self.num_filled[handover.sources]

    def rewind(self, row, num_kept):
        is_accepted_already = self.scheduler.batch.max_lags[row] > 0
        self._settle_draft(row, num_kept)
        if not is_accepted_already:
            self.blank(row)

    def blank(self, row, lag=0):
        """The slots of rejected tokens are blank again."""
        blocks, size = self.scheduler.blocks, self.info.block_size
        first, offset = divmod(self.scheduler.batch.num_computed[row] - lag, size)
        for block in blocks.tables[:, row, first : blocks.num_blocks[row]].T:
            self.num_filled[block], offset = offset, 0

    def check_preemption(self, sequence):
        """None happens while a draft holds a block.

        A row may have the one for its next token, if no bucket had room for that decode.
        """
        batch = self.scheduler.batch
        if batch.num_tokens[sequence.row] < batch.max_len[sequence.row]:
            needed = -(
                -np.maximum(batch.num_tokens, batch.num_computed + 1) // self.info.block_size
            )
            assert (self.scheduler.blocks.num_blocks <= needed).all()
        self._requeue(sequence)

    @staticmethod
    def _blanking(allocate, filled):
        def wrapper(count):
            blocks = allocate(count)
            filled[blocks] = 0
            return blocks

        return wrapper

    def _filling(self, restore):
        def wrapper(hashes):
            blocks = restore(hashes)
            self.num_filled[blocks] = self.info.block_size
            return blocks

        return wrapper

    def check_writes(self, step):
        """Each slot is written once, and a block is shared only from the step that fills it."""
        size, filled = self.info.block_size, self.num_filled
        for block, offset in zip(*np.divmod(step.layout.slots.ravel(), size), strict=True):
            assert filled[block] == offset
            filled[block] += 1
        assert (filled[self.pool.ref_counts > 1] == size).all()

    def check_books(self):
        blocks = self.scheduler.blocks
        held = [*self.scheduler._pins.values()]
        held += [blocks.tables[:, row, :n] for row, n in enumerate(blocks.num_blocks)]
        if split := self.scheduler.split:
            held.append(split._runs[split._is_slot])
        counts = np.bincount(np.concatenate(held, axis=None), minlength=len(self.num_filled))[1:]
        assert (self.pool.ref_counts == [0, *counts]).all()
        assert self.pool.num_free == np.count_nonzero(counts == 0)
        assert {*self.pool._blank, *self.pool._idle} == {*np.flatnonzero(counts == 0) + 1}
        assert {digest: block for block, digest in self.pool._hashes.items()} == self.pool._by_hash
        assert (self.num_filled[list(self.pool._hashes)] == self.info.block_size).all()
        self.check_pages(blocks.host)
        if states := self.scheduler.states:
            self.check_state_books(states)

    @staticmethod
    def check_pages(host):
        if host is not None:
            assert sorted([*host._pages.values(), *host._blank]) == list(range(host._num_touched))

    def check_state_books(self, states):
        self.check_pages(states.host)
        batch = self.scheduler.batch
        rows = list(batch.sequences)
        held = [slot for row in rows for slot in {states._own[row], states._next_reads[row]}]
        held += [slot for _, slot in (*states._latest.values(), *states._tentative.values())]
        held += states._trials.values()
        if split := self.scheduler.split:
            held += np.flatnonzero(~split._is_slot).tolist()
            assert states.num_slots == np.count_nonzero(split._is_slot[1:]) >= 2
        counts = np.bincount(np.array(held, int), minlength=self.info.max_state_slots + 1)
        assert (states.pool.ref_counts == counts).all()
        assert states.pool.num_free == np.count_nonzero(counts[1:] == 0)
        assert not states.pool._hashes.keys() & set(states._own[rows].tolist())
        assert states._planned == {key for row in rows for key in states._plans[row].values()}
        assert states._latest.keys() <= set(rows)
        for row, (num_tokens, slot) in states._latest.items():
            sequence, token_ids = batch.sequences[row], batch.tokens(row)[:num_tokens]
            if len(token_ids) == num_tokens and not sequence.request.images:
                assert self._states[slot] == digests(token_ids, is_long=sequence.is_long)[-1]


def run_scenario(
    seed,
    *,
    speculates=False,
    offloads=False,
    is_hybrid=False,
    has_drafter=False,
    overlaps=False,
    is_elastic=False,
):
    rng = random.Random(seed)
    info = random_info(rng)
    if offloads:
        info = replace(info, num_host_pages=rng.choice([1, 6, 30, 200, 200]))
        info = replace(info, num_blocks=min(info.num_blocks, 32 // info.block_size))
    if is_hybrid:
        info = replace(info, num_state_slots=rng.choice([2, 4, 12, 60, 60]))
        info = replace(info, max_replay_len=65 * speculates)
        info = replace(info, num_blocks=rng.choice([24, 40, 400, 400]) // info.block_size)
    if is_hybrid and offloads:
        info = replace(info, num_state_slots=rng.choice([2, 3, 6, 12]))
        info = replace(info, num_host_snapshots=rng.choice([1, 4, 16, 60]))
    if is_elastic:
        info = replace(info, blocks_per_slot=rng.choice([1, 3, 8, 20]))
        info = replace(info, num_blocks=rng.choice([24, 40, 64, 120]) // info.block_size)
        info = replace(info, num_state_slots=rng.choice([2, 2, 4, info.max_state_slots]))
    if has_drafter:
        info = replace(info, has_drafter=True, num_stages=1)
    if overlaps:
        info = replace(info, overlaps_drafts=True, overlap=max(info.overlap, 1))
        info = replace(info, drops_trials=seed % 3 > 0)
    simulator = Simulator(with_room_for_drafts(rng, info) if speculates else info)
    engine = Engine(
        simulator, prefix_caching=rng.random() < 0.7 or offloads, chunked_prefill=rng.random() < 0.9
    )
    if has_drafter:
        engine.speculate(Speculation(Drafter(simulator), rng.choice([1, 3, 9])))
    elif speculates:
        engine.speculate(random_speculation(rng, engine.info))
    audit, switch = BlockAudit(engine, simulator), engine.info.rope_switch
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(rng.randint(10, 24))] for _ in range(2)]
    arrivals = [random_request(rng, str(index), stems) for index in range(12)]
    if has_drafter:  # the simulated one would not know what they show
        arrivals = [replace(each, images=()) for each in arrivals]
    if overlaps:  # a few need the host, and so interrupt the overlap
        free = {"settings": SamplerSettings(), "min_tokens": 0, "bad_words": ()}
        free |= {"allowed_token_ids": None, "max_tokens": None}
        arrivals = [replace(each, **free) if rng.random() < 0.85 else each for each in arrivals]
    if is_hybrid:  # the last to arrive go on from the replies to the first
        arrivals[:6] = [next_turn(rng, each, switch) for each in arrivals[6:]]
    if offloads:  # each prompt comes again, after the others have pushed it out
        arrivals += [replace(each, request_id=f"again {each.request_id}", n=1) for each in arrivals]
    admitted, ended, outputs, scores = {}, set(), defaultdict(list), {}

    for _ in range(20_000):
        while arrivals and rng.random() < 0.3:
            if is_hybrid and arrivals[-1].request_id[:-1] in engine._scheduler.requests:
                break  # a next turn waits for the reply
            request = arrivals.pop()
            try:
                admitted[request.request_id] = request, engine.check(request)
            except ValueError:
                continue
            engine.add(request)
        if admitted and rng.random() < 0.02:
            request, _ = rng.choice(list(admitted.values()))
            engine.abort(request.request_id)
            ended |= {(request.request_id, index) for index in range(request.n)}

        for update in engine.step():
            key = update.request_id, update.index
            request, max_len = admitted[update.request_id]
            assert key not in ended
            if update.logprobs is not None:
                chain = state(request, [*request.prompt_ids, *outputs[key]], switch)[-1:]
                for stop in range(1, len(update.token_ids)):
                    seen = [*request.prompt_ids, *outputs[key], *update.token_ids[:stop]]
                    chain.append(state(request, seen, switch)[-1])
                assert [entry.logprob for entry in update.logprobs] == chain
            if update.prompt_logprobs is not None:
                assert scores.setdefault(key, update.prompt_logprobs) is update.prompt_logprobs
            outputs[key] += update.token_ids
            expected = expected_tokens(request, update.index, max_len, switch)
            assert outputs[key] == expected[: len(outputs[key])]
            assert (outputs[key] == expected) == (update.finish_reason is not None)
            if update.finish_reason:
                is_stop = expected[-1] in request.stop_token_ids
                assert update.finish_reason == ("stop" if is_stop else "length")
                ended.add(key)
            elif rng.random() < 0.02:  # as a stop string would
                engine.abort(*key)
                ended.add(key)
        audit.check_books()
        if not arrivals and not engine.has_unfinished:
            break

    assert ended == {(r.request_id, i) for r, _ in admitted.values() for i in range(r.n)}
    for request, _ in admitted.values():
        if request.prompt_logprobs is not None and outputs[request.request_id, 0]:
            entries = scores[request.request_id, 0]
            assert [entry.logprob for entry in entries] == state(
                request, request.prompt_ids, switch
            )[:-1]
            assert [entry.rank for entry in entries] == request.prompt_ids[1:].tolist()
    assert engine.stats().num_used_blocks == 0
    assert engine._scheduler.batch.num_lendable == engine.info.limits.max_num_seqs
    return engine.stats()


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(first):
    """The expected tokens are the same at every overlap, so this compares those as well."""
    runs = [run_scenario(seed) for seed in range(first, first + (3000 if first else 300))]
    assert sum(stats.num_preemptions for stats in runs) > 200
    assert sum(stats.num_cached_tokens for stats in runs) > 1000


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_host_memory_changes_none_of_that(first, monkeypatch):
    """Few copies fit beside a step here, so that they queue up."""
    make_drafts_free(monkeypatch)
    monkeypatch.setattr("ferrule.scheduling.cache.block_manager._COPIED_TOKENS_PER_STEP", 0)
    monkeypatch.setattr("ferrule.scheduling.cache.block_manager._COPIED_TOKENS_PER_TOKEN", 0)
    seeds = range(first, first + (600 if first else 50))
    runs = [run_scenario(seed, speculates=seed % 5 == 0, offloads=True) for seed in seeds]
    assert Stats.total(runs).num_restored_tokens > 500


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_recurrent_states_change_none_of_that_and_no_slot_leaks(first, monkeypatch):
    """Snapshots are worth taking even of these short prompts."""
    monkeypatch.setattr("ferrule.scheduling.cache.state_slots._MIN_SAVED_TOKENS", 2)
    monkeypatch.setattr("ferrule.scheduling.scheduler._REWRITTEN_TOKENS", 1)
    seeds = range(first, first + (600 if first else 40))
    total = Stats.total([run_scenario(seed, is_hybrid=True) for seed in seeds])
    assert total.num_preemptions > 10
    assert total.num_cached_tokens > 100


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_nor_do_snapshots_in_host_memory(first, monkeypatch):
    monkeypatch.setattr("ferrule.scheduling.cache.state_slots._MIN_SAVED_TOKENS", 2)
    monkeypatch.setattr("ferrule.scheduling.scheduler._REWRITTEN_TOKENS", 1)
    seeds = range(first, first + (600 if first else 25))
    total = Stats.total([run_scenario(seed, is_hybrid=True, offloads=True) for seed in seeds])
    assert total.num_restored_snapshots > 20
    assert total.num_restored_tokens > 50


def test_a_preemption_beside_a_decode_that_no_bucket_held():
    assert run_scenario(2537).num_preemptions


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_drafts_change_none_of_that(first, monkeypatch):
    make_drafts_free(monkeypatch)
    seeds = range(first, first + (500 if first else 120))
    total = Stats.total([run_scenario(seed, speculates=True) for seed in seeds])
    assert total.num_preemptions > 50
    assert 1000 < total.num_accepted_tokens < total.num_draft_tokens - 1000


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_nor_do_drafts_with_recurrent_states(first, monkeypatch):
    make_drafts_free(monkeypatch)
    monkeypatch.setattr("ferrule.scheduling.cache.state_slots._MIN_SAVED_TOKENS", 2)
    monkeypatch.setattr("ferrule.scheduling.scheduler._REWRITTEN_TOKENS", 1)
    seeds = range(first, first + (500 if first else 30))
    runs = [run_scenario(s, speculates=True, is_hybrid=True, offloads=s % 3 == 0) for s in seeds]
    total = Stats.total(runs)
    assert total.num_preemptions > 3
    assert total.num_cached_tokens > 100
    assert total.num_restored_snapshots > 0
    assert 300 < total.num_accepted_tokens < total.num_draft_tokens - 300


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_nor_does_a_drafter_whose_cache_is_a_token_ahead(first, monkeypatch):
    make_drafts_free(monkeypatch)
    monkeypatch.setattr("ferrule.scheduling.cache.state_slots._MIN_SAVED_TOKENS", 2)
    monkeypatch.setattr("ferrule.scheduling.scheduler._REWRITTEN_TOKENS", 1)
    total = Stats.total(
        [
            run_scenario(s, speculates=True, has_drafter=True, is_hybrid=s % 2, offloads=s % 3 == 0)
            for s in range(first, first + (600 if first else 30))
        ]
    )
    assert total.num_preemptions > 3
    assert total.num_cached_tokens > 100
    assert total.num_restored_tokens > 0
    assert 300 < total.num_accepted_tokens < total.num_draft_tokens - 300


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_nor_do_steps_that_run_ahead_of_a_draft(first, monkeypatch):
    draft_in_full(monkeypatch)
    monkeypatch.setattr("ferrule.scheduling.cache.state_slots._MIN_SAVED_TOKENS", 2)
    monkeypatch.setattr("ferrule.scheduling.scheduler._REWRITTEN_TOKENS", 1)
    met = Counter()

    def count_while_ahead(name):
        method = getattr(RunningBatch, name)

        def counting(batch, row, *args):
            met[name] += batch.max_lags[row] > 0
            return method(batch, row, *args)

        monkeypatch.setattr(RunningBatch, name, counting)

    count_while_ahead("settle_draft"), count_while_ahead("remove")
    kind = {"speculates": True, "has_drafter": True, "overlaps": True}
    seeds = range(first, first + (600 if first else 80))
    total = Stats.total(
        [run_scenario(s, is_hybrid=s % 2, offloads=s % 3 == 0, **kind) for s in seeds]
    )
    assert met["settle_draft"] > total.num_drafts / 3
    assert met["remove"] > 10
    assert total.num_preemptions > 3
    assert total.num_cached_tokens > 100
    assert total.num_restored_tokens > 0
    assert 300 < total.num_accepted_tokens < total.num_draft_tokens - 300
