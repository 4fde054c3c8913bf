"""Requests go to the engine's process, and its reports go to the streams that wait for them."""

import asyncio
import itertools
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ferrule.cluster.engine_link import RequestSender
from ferrule.cluster.engine_messages import (
    Abort,
    AddTexts,
    Event,
    Failure,
    PoolingReport,
    PrefixCacheReset,
    Report,
    ResetPrefixCache,
    Steer,
    Steered,
)
from ferrule.cluster.engine_process import EngineProcess
from ferrule.scheduling.control import Status
from ferrule.scheduling.request import Stats
from ferrule.worker.texts import Floats, Texts

from .assembly import OpenRequest, OutputAssembler
from .inputs import Submission
from .output_stream import EngineDeadError, OutputStream
from .samples import Sample

logger = logging.getLogger(__name__)

_CHECK_THREADS = 32  # they only wait for another process, and a caller has one at a time
_DRAIN_POLL_SECONDS = 0.005
_REMINDER_SECONDS = 10


class Dispatcher:
    """The caller's event loop calls it when the socket has news. Only checks need a task.

    Loops may take turns, as they do when a program calls `asyncio.run` twice.
    """

    def __init__(self, process: EngineProcess, assembler: OutputAssembler) -> None:
        self._process, self._assembler = process, assembler
        self._channel = process.channel
        self._pid = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._serials = itertools.count()
        self._streams: dict[OpenRequest, OutputStream] = {}
        self._resets: deque[asyncio.Future[bool]] = deque()
        self._steerings: deque[asyncio.Future[Any]] = deque()
        self._held_back: list[OpenRequest] = []
        self._num_drains = 0
        self.status = Status()
        self._reminder: asyncio.TimerHandle | None = None
        self._jobs: dict[str, asyncio.Future[Floats]] = {}
        self._stats = Stats()
        self._failure: str | None = None
        self._is_released = False
        self._sender = RequestSender()
        self.check_threads = ThreadPoolExecutor(_CHECK_THREADS, "ferrule-check")

    @property
    def failure(self) -> str | None:
        """Why the engine is dead, or None while it lives."""
        if self._failure is None and self._process.has_ended:
            return self._process.describe_end()
        return self._failure

    def stats(self) -> Stats:
        """A request that the engine has yet to read counts as waiting."""
        num_unseen = len(self._assembler) - self._stats.num_running - self._stats.num_waiting
        return replace(self._stats, num_waiting=self._stats.num_waiting + max(num_unseen, 0))

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """The names of the adapters of the requests that have a token, and of those that wait."""
        running, waiting = set[str](), set[str]()
        for request in self._streams:
            if adapter := request.submission.lora_request:
                (running if request.stats.first_token_ts else waiting).add(adapter.name)
        return running, waiting

    def attach(self) -> asyncio.AbstractEventLoop:
        """Listen on the running loop. Raises if the engine is dead."""
        if self._failure:
            raise EngineDeadError(self._failure)
        if os.getpid() != self._pid:
            raise RuntimeError("this engine belongs to the process that made it; make a new one")
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._is_used_elsewhere():
                raise RuntimeError(
                    "this engine is in use by another thread's event loop; hand the call to that "
                    "loop with asyncio.run_coroutine_threadsafe"
                )
            self._detach()
            loop.add_reader(self._channel.fileno(), self._read)
            self._loop = loop
            self._set_reminder()
        return loop

    def submit(self, submissions: Sequence[Submission], arrival_time: float) -> OutputStream:
        """The caller must `abort` the stream if it leaves before the end."""
        loop = self.attach()
        if not (self.status.is_paused or self.status.asleep or self._steerings):  # or it may wait
            self.status.check()
        # The engine never sees an id twice, so what it says of an aborted request reaches no other.
        requests = [
            self._assembler.add(each, arrival_time, f"{each.request.request_id}#{serial}")
            for each, serial in zip(submissions, self._serials, strict=False)
        ]
        stream = OutputStream(requests, loop)
        self._streams.update(dict.fromkeys(requests, stream))
        if self._num_drains:
            self._held_back += requests
        else:
            self._send(requests)
        return stream

    def streams(self) -> set[OutputStream]:
        return set(self._streams.values())

    @asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Waits for the requests in flight to end. New ones are held back until the block's end."""
        in_flight = self._streams.keys() - self._held_back
        self._num_drains += 1
        try:
            while not self._streams.keys().isdisjoint(in_flight):
                if self.status.hindrance:
                    break  # they could not
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            yield
        finally:
            self._num_drains -= 1
            if self._held_back and not self._num_drains:
                held_back, self._held_back = self._held_back, []
                self._send([request for request in held_back if request in self._streams])

    async def steer(self, action: str, /, **arguments: Any) -> Any:
        """What that method of the engine's `Control` returns. Cancelling this does not stop it."""
        answer = self.attach().create_future()
        self._channel.send(Steer(action, arguments))
        self._steerings.append(answer)
        return await answer

    def abort(self, stream: OutputStream) -> None:
        """Each unfinished request gets a last output, and the engine frees its blocks."""
        aborted = [request for request in list(stream.requests) if self._streams.pop(request, None)]
        for request in aborted:
            self._assembler.abort(request.key)
            stream.notify(request)
        if aborted:
            self._channel.send(Abort([(request.key, None) for request in aborted]))

    async def pool(self, texts: Texts) -> Floats:
        """A pooling model's rows for these texts. Cancelling this drops them."""
        rows, job_id = self.attach().create_future(), str(next(self._serials))
        self._jobs[job_id] = rows
        self._channel.send(AddTexts(job_id, texts))
        try:
            return await rows
        finally:
            if self._jobs.pop(job_id, None):
                self._channel.send(Abort([(job_id, None)]))

    async def reset_prefix_cache(self) -> bool:
        self._resets.append(answer := self.attach().create_future())
        self._channel.send(ResetPrefixCache())
        return await answer

    def close(self) -> None:
        """Any thread may call this."""
        if os.getpid() != self._pid:  # a fork is exiting, and the engine is not its to end
            return
        self._failure = self._failure or "the engine was shut down"
        if not self._is_used_elsewhere():  # or else that loop is about to read the end
            self._release()
        self._process.stop()

    def _send(self, requests: list[OpenRequest]) -> None:
        keyed = [replace(each.submission.request, request_id=each.key) for each in requests]
        for command in self._sender.commands(keyed):
            self._channel.send(command)

    def _read(self) -> None:
        try:
            for event in self._channel.receive():
                self._handle(event)
        except EOFError:
            self._fail(self._failure or self._process.describe_end())
        except Exception as error:  # updates were lost, so some caller would wait for ever
            logger.exception("A report from the engine could not be read")
            self._fail(f"a bug in Ferrule ({type(error).__name__}: {error})")

    def _handle(self, event: Event) -> None:
        match event:
            case Report(updates, stats, time):
                self._stats = stats
                due, stopped, unchecked = self._assembler.ingest(updates, time)
                self._notify(due)
                for request, sample in unchecked:
                    self._streams[request].in_turn(partial(self._check, request, sample))
                if stopped:
                    self._channel.send(Abort([*stopped]))
            case PoolingReport(finished, stats):
                self._stats = stats
                for job_id, rows in finished:
                    if (job := self._jobs.pop(job_id, None)) and not job.done():
                        job.set_result(rows)
            case PrefixCacheReset(is_done):
                if not (answer := self._resets.popleft()).done():
                    answer.set_result(is_done)
            case Steered(status, value, failure):
                self.status = status
                self._set_reminder()
                self._assembler.set_weight_version(status.weight_version)
                if (steering := self._steerings.popleft()).done():
                    return
                if failure:
                    steering.set_exception(failure.as_error())
                else:
                    steering.set_result(value)
            case Failure(type_names, message, traceback):
                logger.error("%s", traceback.rstrip())
                self._fail(f"the engine failed ({type_names[0]}: {message})")

    def _set_reminder(self) -> None:
        """A trainer that forgets to wake the engine must not wait in silence."""
        if self._reminder:
            self._reminder.cancel()
        if self._loop and self.status.hindrance:
            self._reminder = self._loop.call_later(_REMINDER_SECONDS, self._remind)

    def _remind(self) -> None:
        if self._streams:
            logger.warning("Requests are waiting, as %s", self.status.hindrance)
        self._set_reminder()

    def _notify(self, due: Iterable[OpenRequest]) -> None:
        streams = self._streams
        for request in due:
            stream = streams[request] if request.num_unfinished else streams.pop(request)
            stream.notify(request)

    async def _check(self, request: OpenRequest, sample: Sample) -> None:
        if request not in self._streams:
            return
        try:
            fault = await asyncio.wrap_future(self.check_threads.submit(sample.fault))
        except Exception as error:  # or its caller would wait for ever
            logger.exception("A sample could not be checked")
            fault = f"a bug in Ferrule ({type(error).__name__}: {error})"
        if self._assembler.settle(request, sample, fault):
            self._notify([request])

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            self._failure = reason
            logger.error("No request can be answered any more: %s", reason)
        self._release()

    def _release(self) -> None:
        if self._is_released:
            return
        assert self._failure
        self._is_released = True
        self._detach()
        self._channel.close()
        for stream in set(self._streams.values()):
            with suppress(RuntimeError):  # its loop is closed
                stream.fail(self._failure)
        answers: list[asyncio.Future[Any]] = [*self._resets, *self._steerings, *self._jobs.values()]
        self._jobs.clear()
        for answer in answers:
            if not answer.done():
                answer.set_exception(EngineDeadError(self._failure))
        self._streams.clear()
        self._assembler.clear()
        self._stats = replace(self._stats, num_running=0, num_waiting=0, num_used_blocks=0)

    def _detach(self) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._channel.fileno())
        self._loop = None

    def _is_used_elsewhere(self) -> bool:
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return False
        return self._loop is not None and self._loop.is_running()
