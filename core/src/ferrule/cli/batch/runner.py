"""Running the lines of a batch that have no answer yet."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil
from tqdm import tqdm

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.engine_args import AsyncEngineArgs, model_source
from ferrule.server import loop
from ferrule.server.args import ServerArgs
from ferrule.server.errors import ApiError
from ferrule.server.service import Service

from .input_file import InputFile, Place
from .requests import BadLine, Request, read_requests
from .results import Results
from .settings import Settings

logger = logging.getLogger(__name__)

_MAX_ERRORS_LOGGED = 5
_LOG_PERIOD_SECONDS = 10


def run_batch(
    source: Path, target: Path, args: AsyncEngineArgs, options: ServerArgs, *, overwrite: bool
) -> int:
    """Gives the exit status."""
    if target.exists() and target.samefile(source):
        raise ValueError(f"{target} is the input too; name another output")
    with (
        InputFile(source, options.max_body_bytes) as file,
        Settings(args, options) as settings,
        Results(target, settings) as results,
    ):
        args = settings.args
        if commit := model_source(args).commit:
            logger.info("The model is at --revision %s", commit)
        read = partial(read_requests, file, options)
        num_lines, num_requests = _survey(read(), results, resume=not overwrite)
        num_kept = len(results)
        if num_kept or results.num_dropped:
            message = "Resuming %s: %d answers are kept; %d error or torn rows are dropped"
            logger.info(message, target, num_kept, results.num_dropped)
        if results.has_rows_by_names:
            logger.warning(
                "Some answers are from a release that recorded only the model's name and some "
                "flags; if its files or other flags have changed since, pass --overwrite"
            )
        batch = _Batch(read, results, num_lines)
        if num_requests == num_kept:
            batch.record_bad_lines()
        else:
            # With the first run's seed, repeats of a prompt would repeat its samples.
            with AsyncLLMEngine(replace(args, seed=(args.seed + num_kept) % 2**64)) as engine:
                _ = settings.key  # or the event loop would wait for it
                logger.info("Ready in %.1f s", time.time() - psutil.Process().create_time())
                loop.run(batch.run(engine, options))
        if batch.stopped_by:
            message = "Stopped with %d of %d rows in %s; the same command resumes"
            logger.warning(message, len(results), num_lines, target)
            return 128 + batch.stopped_by
        results.settle()
        file.check_unchanged()
    num_answers = len(results) - batch.num_errors
    level = logging.WARNING if batch.num_errors or not num_lines else logging.INFO
    logger.log(level, "%s has %d answers and %d error rows", target, num_answers, batch.num_errors)
    return 1 if batch.num_errors and not num_answers else 0


def _survey(
    entries: Iterator[Request | BadLine], results: Results, *, resume: bool
) -> tuple[int, int]:
    """Counts the lines and the requests among them, and finds those that have an answer."""
    num_lines, lines_by_key = 0, {}
    for entry in entries:
        num_lines += 1
        if isinstance(entry, Request):
            lines_by_key[entry.key] = entry.place.number
    if resume:
        results.resume(lines_by_key)
    return num_lines, len(lines_by_key)


class _Batch:
    def __init__(
        self, read: Callable[[], Iterator[Request | BadLine]], results: Results, num_lines: int
    ) -> None:
        self._results, self._num_lines = results, num_lines
        self._entries = (entry for entry in read() if entry.place.number not in results)
        self._logged_at = time.monotonic()
        self.num_errors = 0
        self.stopped_by: signal.Signals | None = None

    def record_bad_lines(self) -> None:
        """For a batch with nothing else left, which needs no model."""
        with self._begin():
            for entry in self._entries:
                assert isinstance(entry, BadLine)
                self._record_bad_line(entry)

    async def run(self, engine: AsyncLLMEngine, options: ServerArgs) -> None:
        """Twice what the engine runs at once keeps it full, and no more of the input is held."""
        service, requests = Service(engine, options), self._requests()
        for adapter in service.intake.adapters.values():  # the rows' key stands for these weights
            service.intake.inputs.adapters.pin(adapter)

        async def work() -> None:
            for request in requests:
                await self._answer(service, engine, request)
                await asyncio.sleep(0)  # refusals never wait, and a signal must get its turn

        def stop(reason: signal.Signals | None = None) -> None:
            self.stopped_by = self.stopped_by or reason
            for worker in workers:
                worker.cancel()

        with self._begin():
            workers = [asyncio.create_task(work()) for _ in range(2 * engine.max_num_seqs)]
            for each in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(each, stop, each)
            await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
            stop()
            outcomes = await asyncio.gather(*workers, return_exceptions=True)
        failure = next((each for each in outcomes if isinstance(each, Exception)), None)
        if failure and not self.stopped_by:  # a signal to the whole group may end the engine first
            raise failure

    def _begin(self) -> "tqdm[NoReturn]":
        """The first change to the output. It waits until now, in case the model fails to load."""
        self._results.settle()
        self._bar = tqdm(
            total=self._num_lines, initial=len(self._results), unit="request", disable=None
        )
        return self._bar

    def _requests(self) -> Iterator[Request]:
        for entry in self._entries:
            if isinstance(entry, Request):
                yield entry
            else:
                self._record_bad_line(entry)

    def _record_bad_line(self, bad: BadLine) -> None:
        self._results.add_bad_line(bad)
        self._count(bad.place, bad.message)

    async def _answer(self, service: Service, engine: AsyncLLMEngine, request: Request) -> None:
        try:
            self._results.add_reply(request, await service.reply(request.url, request.body))
            self._count(request.place)
        except ApiError as error:
            if engine.errored:
                raise RuntimeError(
                    f"the engine failed with {len(self._results)} of {self._num_lines} rows "
                    f"written, and the same command resumes: {error}"
                ) from None
            self._results.add_refusal(request, error)
            self._count(request.place, str(error))

    def _count(self, place: Place, error: str | None = None) -> None:
        if error is not None:
            self.num_errors += 1
            self._bar.set_postfix(errors=self.num_errors, refresh=False)
            if self.num_errors <= _MAX_ERRORS_LOGGED:
                logger.warning("%s: %s", str(place).capitalize(), error)
        self._bar.update()
        if self._bar.disable and time.monotonic() > self._logged_at + _LOG_PERIOD_SECONDS:
            self._logged_at = time.monotonic()
            message = "%d of %d rows are done, with %d errors"
            logger.info(message, len(self._results), self._num_lines, self.num_errors)
