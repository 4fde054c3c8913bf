"""The step loop of a pooling model. Texts come and go in arrays, and none is handled alone."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn

import numpy as np

from ferrule.worker.protocol import WorkerInfo
from ferrule.worker.texts import Floats, PoolingExecutor, Texts

from .request import Request, Stats, Update


class Pooled(NamedTuple):
    """A job's result: a row for each of its texts or, with a token's task, for each token."""

    job_id: str
    rows: Floats


class AnyPoolingEngine(ABC):
    """What a front end asks of a pooling model's engine. As an `AnyEngine` it takes no request."""

    info: WorkerInfo

    @property
    @abstractmethod
    def has_unfinished(self) -> bool: ...

    @abstractmethod
    def add_texts(self, job_id: str, texts: Texts) -> None:
        """Queue some texts, under an id that was never used before."""

    @abstractmethod
    def abort(self, request_id: str, index: int | None = None) -> None:
        """Drop a job. An unknown one is ignored."""

    @abstractmethod
    def pool(self) -> list[Pooled]:
        """The jobs that one step finishes."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def close(self) -> None: ...

    def check(self, request: Request) -> NoReturn:
        raise ValueError("a pooling model generates no text")

    def add(self, request: Request) -> None:
        self.check(request)

    def step(self) -> list[Update]:
        return []

    def reset_prefix_cache(self) -> bool:
        return not self.has_unfinished


@dataclass(slots=True)
class _Job:
    texts: Texts
    num_scheduled: int = 0
    rows: list[Floats] = field(default_factory=list)


class _Share(NamedTuple):
    """What a job has in a step."""

    job_id: str
    num_rows: int
    is_last: bool


class PoolingEngine(AnyPoolingEngine):
    """Jobs go by arrival. A step may hold several, and a job may span several steps."""

    def __init__(self, executor: PoolingExecutor) -> None:
        self.info, self._executor = executor.info, executor
        self._is_by_token = bool(self.info.pooling and self.info.pooling.is_by_token)
        self._jobs: dict[str, _Job] = {}
        self._waiting: dict[str, _Job] = {}
        self._in_flight: deque[tuple[list[_Share], Callable[[], Floats]]] = deque()
        self._stats = Stats()

    @property
    def has_unfinished(self) -> bool:
        return bool(self._jobs)

    def add_texts(self, job_id: str, texts: Texts) -> None:
        self._jobs[job_id] = self._waiting[job_id] = _Job(texts)

    def abort(self, request_id: str, index: int | None = None) -> None:
        self._jobs.pop(request_id, None)
        self._waiting.pop(request_id, None)

    def pool(self) -> list[Pooled]:
        while self._waiting and len(self._in_flight) <= self.info.overlap:
            shares, texts = self._schedule()
            self._in_flight.append((shares, self._executor.pool(texts)))
        if not self._in_flight:
            return []
        shares, wait = self._in_flight.popleft()
        rows, finished = wait(), []
        for job_id, num_rows, is_last in shares:
            own, rows = rows[:num_rows], rows[num_rows:]
            if job := self._jobs.get(job_id):
                job.rows.append(own)
                if is_last:
                    finished.append(Pooled(job_id, np.concatenate(self._jobs.pop(job_id).rows)))
        return finished

    def clear(self) -> None:
        self._jobs, self._waiting = {}, {}
        while self._in_flight:
            with suppress(Exception):  # nobody is left to tell
                self._in_flight.popleft()[1]()

    def stats(self) -> Stats:
        num_waiting = sum(len(x.texts) - x.num_scheduled for x in self._waiting.values())
        return replace(
            self._stats,
            num_running=sum(job.num_scheduled for job in self._jobs.values()),
            num_waiting=num_waiting,
            num_late_compilations=self._executor.num_late_compilations(),
        )

    def close(self) -> None:
        self.clear()
        self._executor.close()

    def _schedule(self) -> tuple[list[_Share], Texts]:
        room, seats = self.info.limits.max_num_tokens, self.info.max_num_seqs
        shares, parts = list[_Share](), list[Texts]()
        for job_id, job in self._waiting.items():
            first, starts = job.num_scheduled, job.texts.starts
            num_fitting = int(starts.searchsorted(int(starts[first]) + room, "right")) - 1 - first
            if (count := max(min(num_fitting, seats), not parts)) < 1:
                break
            job.num_scheduled += count
            parts.append(part := job.texts.cut(first, job.num_scheduled))
            num_tokens, is_last = len(part.token_ids), job.num_scheduled == len(job.texts)
            shares.append(_Share(job_id, num_tokens if self._is_by_token else count, is_last))
            room, seats = room - num_tokens, seats - count
            self._stats.num_prompt_tokens += num_tokens
            self._stats.num_computed_tokens += num_tokens
            if not is_last:
                break
        for share in shares:
            if share.is_last:
                del self._waiting[share.job_id]
        self._stats.num_steps += 1
        return shares, Texts.join(parts)
