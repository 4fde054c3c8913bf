"""Watching a worker group's lifelines: while it loads, while it steps, and while it is idle."""

import logging
import select
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ferrule.ipc.channel import Channel, encode
from ferrule.worker.phases import Phase
from ferrule.worker.protocol import WorkerInfo

from .engine_messages import Failure, Ready
from .worker_group import INTERFACE_VARIABLES, WorkerGroup
from .worker_messages import PULSE_SECONDS, Load, Log, News, Pulse

logger = logging.getLogger(__name__)

# A rank's death shows as its peers' errors too, and those may be read first.
_BLAME_SECONDS = 1.0
# How long an error waits for the other ranks to be gone. One may hang in a driver, or out of reach.
_CLEAN_UP_SECONDS = 2.0
_SILENCE_SECONDS = 4 * PULSE_SECONDS
# Loading a library holds the GIL, which a pulse needs.
_LOADING_SILENCE_SECONDS = 120
# For ranks that wait for each other at start-up, however short a step's limit is.
_LEAST_WAIT_SECONDS = 120


class Supervisor:
    """At the first fault its thread finds the rank to blame, calls `on_end`, and ends all."""

    def __init__(self, group: WorkerGroup, timeout: float, on_end: Callable[[], None]) -> None:
        self._group, self._timeout, self._on_end = group, timeout, on_end
        self._lifelines = [Channel[News](member.lifeline, News) for member in group.members]
        self._silences = [0.0] * len(self._lifelines)
        self._phases = [Phase.BEFORE] * len(self._lifelines)
        self._seconds_joining = 0.0  # since the last rank began to
        self._stalls = [""] * len(self._lifelines)
        self._seconds_stalled = 0.0  # since any rank last did some of its warm-up
        self._infos: dict[int, WorkerInfo] = {}
        self._failures: dict[int, Failure] = {}
        self._lost: list[int] = []
        self._warnings: set[str] = set()
        self._verdict: str | Failure | None = None
        self._is_settled = threading.Event()  # all are ready, or there is a verdict
        self._is_judged = threading.Event()
        self._clean_up_deadline: float | None = None  # only after a fault
        self._thread = threading.Thread(target=self._run, name="ferrule-supervisor", daemon=True)
        self._thread.start()

    def load(self) -> WorkerInfo:
        """Raises what a rank's start-up raised."""
        level = logging.getLogger("ferrule").getEffectiveLevel()
        try:
            frames = [
                encode(Load(member.config, max(level, logging.WARNING) if rank else level))
                for rank, member in enumerate(self._group.members)
            ]
        except (TypeError, OverflowError) as error:
            raise ValueError(f"engine arguments must hold only JSON data: {error}") from None
        for lifeline, frame in zip(self._lifelines, frames, strict=True):
            lifeline.send_frame(frame)
        self._is_settled.wait()
        self.check()
        return self._infos[0]

    def check(self) -> None:
        if self._verdict:
            self.raise_verdict()

    def raise_verdict(self) -> NoReturn:
        """For whoever has seen a sign of the end. As a rule, no process is left by then."""
        self._wait_for_clean_up()
        assert self._verdict
        if isinstance(self._verdict, str):
            raise RuntimeError(self._verdict) from None
        error = self._verdict.as_error()
        error.add_note(f"It came from {self._name(next(iter(self._failures)))}.")
        raise error from None

    def time_out(self) -> NoReturn:
        silent = self._silent_for(_SILENCE_SECONDS)
        cause = f"{silent} stopped responding" if silent else "every rank is alive, but stuck"
        self._clean_up_deadline = time.monotonic() + _CLEAN_UP_SECONDS
        self.stop(f"a step took more than {self._limit}: {cause}")
        self.raise_verdict()

    def stop(self, reason: str) -> None:
        self._verdict = self._verdict or reason
        for lifeline in self._lifelines:
            lifeline.hang_up()
        if threading.current_thread() is not self._thread:  # which may be collecting garbage
            self._wait_for_clean_up()

    def _wait_for_clean_up(self) -> None:
        self._is_judged.wait()
        deadline = self._clean_up_deadline
        self._thread.join(deadline and max(deadline - time.monotonic(), 0))

    def _run(self) -> None:
        try:
            verdict = self._watch()
        except Exception as error:
            logger.exception("A worker's message could not be read")
            verdict = f"a bug in Ferrule ({type(error).__name__}: {error})"
        if not self._verdict:
            self._clean_up_deadline = time.monotonic() + _CLEAN_UP_SECONDS
            self._verdict = verdict
        self._on_end()
        self._is_judged.set()
        self._is_settled.set()
        for lifeline in self._lifelines:
            lifeline.close()
        self._group.stop()

    def _watch(self) -> str | Failure:
        while not (self._verdict or self._lost or self._failures):
            self._listen()
            least = _SILENCE_SECONDS if self._is_settled.is_set() else _LOADING_SILENCE_SECONDS
            if silent := self._silent_for(max(self._timeout, least)):
                return f"{silent} stopped responding for more than {self._limit}"
            patience = max(self._timeout, _LEAST_WAIT_SECONDS)
            if self._seconds_joining > patience:
                return self._blame_links()
            if self._seconds_stalled > patience and self._is_stalled():
                return self._blame_stalls()
        deadline = time.monotonic() + _BLAME_SECONDS
        while not (self._verdict or self._lost) and time.monotonic() < deadline:
            if len(self._failures) == len(self._lifelines):
                break
            self._listen()
        if self._verdict:
            return self._verdict
        is_loading = not self._is_settled.is_set()
        if self._lost:
            first, *others = self._lost
            when = " while the model loaded" if is_loading else ""
            rest = "".join(f"; {self._name(rank)} is gone too" for rank in others)
            return f"{self._name(first)} {self._group.describe_end(first)}{when}{rest}"
        rank, failure = next(iter(self._failures.items()))
        if is_loading:
            return failure
        logger.error("%s", failure.traceback.rstrip())
        return f"{self._name(rank)} failed ({failure.type_names[0]}: {failure.message})"

    def _listen(self) -> None:
        readable, began = select.poll(), time.monotonic()
        for lifeline in self._lifelines:
            readable.register(lifeline, select.POLLIN)
        readable.poll(PULSE_SECONDS * 1000)
        waited = min(time.monotonic() - began, PULSE_SECONDS)  # more, if we were suspended too
        self._seconds_joining += waited * (min(self._phases) == Phase.JOINING)
        self._seconds_stalled = self._seconds_stalled + waited if self._is_stalled() else 0
        for rank, lifeline in enumerate(self._lifelines):
            try:
                news = lifeline.receive()
            except EOFError:
                self._lost.append(rank)
                continue
            self._silences[rank] = 0 if news else self._silences[rank] + waited
            for each in news:
                self._note(rank, each)

    def _note(self, rank: int, news: News) -> None:
        match news:
            case Pulse(phase, stall):
                self._phases[rank], self._stalls[rank] = phase, stall
            case Ready(info):
                self._infos[rank] = info
                if len(self._infos) == len(self._lifelines):
                    self._is_settled.set()
            case Failure():
                self._failures[rank] = news
            case Log(name, level, text) if text not in self._warnings:
                if level >= logging.WARNING and not self._is_settled.is_set():
                    self._warnings.add(text)  # the other ranks are likely to say the same
                logging.getLogger(name).log(level, "%s", text)

    def _blame_links(self) -> str:
        ranks = [rank for rank, phase in enumerate(self._phases) if phase == Phase.JOINING]
        return (
            f"{' and '.join(map(self._name, ranks))} could not join the other ranks within "
            f"{self._limit}; check the links between the devices, and on several machines the "
            f"firewall, {' and '.join(INTERFACE_VARIABLES)}"
        )

    def _is_stalled(self) -> bool:
        """While one rank works, the others may wait for it as long as it takes."""
        unready = [stall for rank, stall in enumerate(self._stalls) if rank not in self._infos]
        return bool(unready) and all(unready)

    def _blame_stalls(self) -> str:
        names: dict[str, list[str]] = {}
        for rank, stall in enumerate(self._stalls):
            if rank not in self._infos:
                names.setdefault(stall, []).append(self._name(rank))
        places = ", ".join(f"{' and '.join(each)} in {stall}" for stall, each in names.items())
        return (
            f"warm-up stood still for more than {self._limit}, with {places}; check the links "
            "between the devices (NCCL_DEBUG=INFO shows NCCL's), try enforce_eager=True, or raise "
            "that limit"
        )

    def _silent_for(self, seconds: float) -> str:
        ranks = [rank for rank, silence in enumerate(self._silences) if silence > seconds]
        return " and ".join(map(self._name, ranks))

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._group.members[rank].whereabouts})"

    @property
    def _limit(self) -> str:
        return f"distributed_timeout_seconds={self._timeout:g}"
