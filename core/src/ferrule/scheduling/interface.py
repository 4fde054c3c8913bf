"""What a front end asks of an engine, be it one `Engine` or replicas of it."""

from typing import Protocol

from ferrule.worker.protocol import WorkerInfo

from .request import Request, Stats, Update


class AnyEngine(Protocol):
    info: WorkerInfo

    @property
    def has_unfinished(self) -> bool: ...

    def check(self, request: Request) -> int: ...

    def add(self, request: Request) -> None: ...

    def abort(self, request_id: str, index: int | None = None) -> None: ...

    def step(self) -> list[Update]:
        """Raises if the processes that it needs have died, even with nothing to do."""

    def clear(self) -> None: ...

    def reset_prefix_cache(self) -> bool: ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...
