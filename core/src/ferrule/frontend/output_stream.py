"""One caller's outputs, made when it asks for them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from ferrule.api.outputs import CompletionOutput, RequestOutput

from .assembly import OpenRequest


class EngineDeadError(RuntimeError):
    """The engine has failed or was shut down, and can answer nothing more."""


class OutputStream:
    """There is no queue: a caller that falls behind finds its deltas merged into one."""

    def __init__(self, requests: Iterable[OpenRequest], loop: asyncio.AbstractEventLoop) -> None:
        self.requests = {request: position for position, request in enumerate(requests)}
        """Those whose last output has not been taken, with their places in the submission."""
        self._loop = loop
        self._due: dict[OpenRequest, int] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._failure: str | None = None
        self._last_job: asyncio.Task[None] | None = None

    def count_backlog(self, count: Callable[[int, int], None]) -> None:
        """`count` gets the tokens and characters that join others which have not been taken."""
        for request in self.requests:
            request.count_backlog = count

    def notify(self, request: OpenRequest) -> None:
        self._due[request] = self.requests[request]
        self.wake()

    def in_turn(self, job: Callable[[], Awaitable[None]]) -> None:
        """Run a job for this caller in the background, after its earlier ones."""

        async def run(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            await job()

        self._last_job = self._loop.create_task(run(self._last_job))

    def fail(self, reason: str) -> None:
        self._failure = reason
        self.wake()

    def wake(self) -> None:
        """End a `wait`, news or not."""
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self) -> None:
        """Wait for news or a `wake`. Raises if the engine is dead and all has been taken."""
        if not self._due:
            await self._change()
            if self._failure and not self._due:
                raise EngineDeadError(self._failure)

    async def wait_until_finished(self) -> None:
        """For requests that give only a final output."""
        while len(self._due) < len(self.requests):
            await self._change()

    async def next(self) -> RequestOutput:
        """The next output of a stream that has one request."""
        await self.wait()
        request, _ = self._due.popitem()
        if not request.num_unfinished:
            del self.requests[request]
        return request.take()

    def take_samples(self) -> list[tuple[int, CompletionOutput]]:
        """Each sample that has news, with its request's place."""
        due, self._due = self._due, {}
        samples = []
        for request, position in due.items():
            for sample in request.take_samples():
                samples.append((position, sample))
            if not request.num_unfinished:
                del self.requests[request]
        return samples

    def _change(self) -> asyncio.Future[None]:
        if self._failure:
            raise EngineDeadError(self._failure)
        self._waiter = self._loop.create_future()
        return self._waiter
