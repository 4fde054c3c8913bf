"""When drafts are made, against a simulated worker whose steps take simulated time."""

import numpy as np
import pytest

from ferrule.backend import Buckets
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.scheduling.speculation import speculator
from ferrule.scheduling.speculation.drafter import Drafter
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.worker.protocol import SamplerSettings
from tests.speculation.guessing import Oracle, draft_in_full
from tests.support.simulator import VOCAB_SIZE, Simulator, expected_tokens, make_info, run_and_check

LENGTH = 400


class Device(Simulator):
    """Its steps run in turn, for `seconds(num_tokens)` each, and the clock moves in the waits."""

    def __init__(self, info, seconds):
        super().__init__(info)
        self.now = self._busy_until = 0.0
        self.num_overlapped = 0
        self._seconds = seconds

    def _release(self, step, *args):
        result = super()._release(step, *args)
        self.num_overlapped += self._busy_until > self.now
        end = self._busy_until = max(self.now, self._busy_until) + self._seconds(
            len(step.token_ids)
        )

        def wait():
            self.now = end + 1e-6
            return result()

        return wait


def answer(sequence):
    return expected_tokens(sequence.request, 0, sequence.request_state.max_len)


def wrong(guesses):
    return [(token_id + 1) % VOCAB_SIZE for token_id in guesses]


def request(index=0, **fields):
    prompt_ids = np.array([index, 1, 2], np.int32)
    fields = {"seed": index, "max_tokens": LENGTH} | fields
    return Request(request_id=str(index), prompt_ids=prompt_ids, **fields)


@pytest.fixture
def run(monkeypatch):
    def run(proposer, seconds=lambda num_tokens: 1, requests=None, **fields):
        info = make_info(max_model_len=512, num_blocks=512, max_num_seqs=32, **fields)
        device, requests = Device(info, seconds), requests or [request()]
        monkeypatch.setattr(speculator, "perf_counter", lambda: device.now)
        engine = Engine(device)
        engine.speculate(Speculation(proposer, 4))
        run_and_check(engine, requests)
        return device, engine.stats()

    return run


@pytest.mark.parametrize("worker", [{"overlap": 0}, {"overlap": 1}, {"num_stages": 2}], ids=str)
def test_good_guesses_come_five_tokens_a_step(run, worker):
    _, stats = run(Oracle(answer), lambda n: 1 + 0.1 * (n - 1), **worker)
    assert stats.num_steps < LENGTH / 4.5
    assert stats.num_accepted_tokens == stats.num_draft_tokens
    assert stats.num_generated_tokens == LENGTH


@pytest.mark.parametrize("is_cheap", [True, False])
@pytest.mark.parametrize("slope", [0.02, 0.25])
def test_wrong_guesses_cost_little_and_steps_overlap_again(run, slope, is_cheap):
    device, stats = run(Oracle(answer, wrong, is_cheap=is_cheap), lambda n: 1 + slope * (n - 1))
    assert stats.num_accepted_tokens == 0
    assert device.now < LENGTH * 1.03
    assert device.num_overlapped > LENGTH * 0.75


def test_a_proposer_with_nothing_to_say_is_seldom_asked(run):
    proposer = Oracle(answer, lambda guesses: [])
    device, stats = run(proposer)
    assert stats.num_drafts == 0
    assert proposer.num_calls < LENGTH / 6
    assert device.num_overlapped > LENGTH * 0.8


def test_drafts_resume_when_the_guesses_get_better(run):
    def late(sequence):
        right = answer(sequence)
        return wrong(right[:100]) + right[100:]

    _, stats = run(Oracle(late), lambda n: 1 + 0.15 * (n - 1))
    assert stats.num_accepted_tokens > (LENGTH - 100) * 0.65


def test_it_backs_off_where_a_draft_token_costs_more_than_a_plain_one(run):
    requests = [request(index, max_tokens=150) for index in range(4)]
    _, stats = run(Oracle(answer), lambda n: n if n <= 4 else 1.2 * n, requests)
    assert 0 < stats.num_draft_tokens < 600 / 4


def test_one_stalled_step_does_not_end_the_drafts(run):
    stalls = iter([100])
    _, stats = run(Oracle(answer), lambda n: next(stalls, 1) if n == 5 else 1)
    assert stats.num_steps < LENGTH / 4.5


def test_drafts_resume_on_a_machine_that_has_slowed_down(run):
    paces = iter([1] * 10)
    _, stats = run(Oracle(answer), lambda n: next(paces, 10))
    assert stats.num_accepted_tokens > LENGTH / 2


def test_drafts_go_to_the_sequences_that_accept_them(run):
    def half_right(sequence):
        return wrong(answer(sequence)) if sequence.request_state.arrival else answer(sequence)

    requests = [request(0), request(1, max_tokens=80)]
    _, stats = run(Oracle(half_right), lambda n: 1 + 0.1 * n, requests)
    assert stats.num_accepted_tokens > LENGTH * 0.7
    assert stats.num_draft_tokens - stats.num_accepted_tokens < 40


@pytest.mark.parametrize(
    "fields",
    [{"settings": SamplerSettings(repetition_penalty=1.1)}, {"bad_words": ((1, 2),)}],
    ids=["penalty", "bad words"],
)
@pytest.mark.parametrize("worker", [{"overlap": 0}, {"defers_sampling": True}, {}], ids=str)
def test_so_do_those_for_a_draw_that_depends_on_the_last(run, fields, worker):
    _, stats = run(Oracle(answer), requests=[request(**fields)], **worker)
    assert stats.num_steps < LENGTH / 4.5
    assert stats.num_accepted_tokens == stats.num_draft_tokens


def run_a_drafter(monkeypatch, percent_right, num_streams=1):
    """With steps that overlap, and the costs of a large hybrid on a GPU."""
    sizes = {"max_model_len": 512, "num_blocks": 2048, "max_num_seqs": 32}
    info = make_info(**sizes, has_drafter=True, overlaps_drafts=True)
    device = Device(info, lambda n: 1 if n <= num_streams else 1.15 + 0.1 * (n / num_streams - 1))
    device.guesses_wrongly = lambda digest: digest % 100 >= percent_right
    monkeypatch.setattr(speculator, "perf_counter", lambda: device.now)
    engine = Engine(device)
    engine.speculate(Speculation(Drafter(device), 3))
    run_and_check(engine, [request(index) for index in range(num_streams)])
    return device, engine.stats()


@pytest.mark.parametrize("num_streams", [1, 8])
def test_a_drafter_that_is_never_right_mostly_just_keeps_its_cache(monkeypatch, num_streams):
    device, stats = run_a_drafter(monkeypatch, 0, num_streams)
    assert stats.num_drafts > stats.num_accepted_tokens == 0
    assert device.now < LENGTH * 1.01
    assert not device.steps[0].prepares_guess
    assert sum(step.prepares_guess for step in device.steps) < LENGTH / 20


def test_a_fair_drafters_runs_of_misses_bring_no_rest(monkeypatch):
    _, stats = run_a_drafter(monkeypatch, 50)
    assert stats.num_drafts > 0.9 * stats.num_steps


def test_drafts_are_cut_to_the_buckets(run):
    shape = make_info(max_model_len=512, max_num_seqs=32).limits.shape
    buckets = Buckets([shape(1), shape(3), shape(32, 1)])
    device, stats = run(Oracle(answer), requests=[request(max_tokens=60)], buckets=buckets)
    assert max(len(step.token_ids) for step in device.steps) == 3
    assert stats.num_accepted_tokens > 30


@pytest.mark.parametrize("has_penalty", [False, True])
def test_a_drafters_guesses_are_waited_for_only_if_the_host_needs_them(monkeypatch, has_penalty):
    draft_in_full(monkeypatch)
    device, events = Simulator(make_info(has_drafter=True)), []
    execute = device.execute

    def noting(step):
        events.append(step.graph)
        wait = execute(step)
        return lambda: (events.append("wait"), wait())[1]

    device.execute, engine = noting, Engine(device)
    engine.speculate(Speculation(Drafter(device), 2))
    settings = SamplerSettings(presence_penalty=float(has_penalty))
    engine.add(request(max_tokens=40, settings=settings))
    while engine.has_unfinished:
        engine.step()
    between = ["wait", "wait", "model"] if has_penalty else ["model", "wait", "wait"]
    cycle = ["draft_head", "draft_head", *between, "wait"]
    assert events[events.index("draft_head") :][:30] == cycle * 5
