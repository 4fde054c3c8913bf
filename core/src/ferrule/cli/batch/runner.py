"""Running the lines of a batch that have no answer yet."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.engine_args import AsyncEngineArgs
from ferrule.server import loop
from ferrule.server.adapters import served_adapters
from ferrule.server.args import ServerArgs
from ferrule.server.errors import ApiError
from ferrule.server.service import Service
from ferrule.text.files import read_text

from .requests import BadLine, Request, digest, open_input, read_requests
from .results import Results

logger = logging.getLogger(__name__)

_MAX_ERRORS_LOGGED = 5
_LOG_PERIOD_SECONDS = 10
# Answers made under different values of these must not share a file.
_ENGINE_SETTINGS = (
    *("revision", "hf_overrides", "load_format", "dtype", "quantization", "kv_cache_dtype"),
    *("tokenizer", "tokenizer_revision", "chat_template"),
    *("generation_config", "override_generation_config", "reasoning_parser"),
)
_REQUEST_SETTINGS = (
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "lora_modules",
)


def run_batch(
    source: Path, target: Path, args: AsyncEngineArgs, options: ServerArgs, *, overwrite: bool
) -> int:
    """Gives the exit status."""
    if target.exists() and target.samefile(source):
        raise ValueError(f"{target} is the input too; name another output")
    served_adapters(args, options)
    with open_input(source) as file, Results(target, *_settings_keys(args, options)) as results:
        read = partial(read_requests, file, options)
        num_lines, num_requests = _survey(read(), results, resume=not overwrite)
        num_kept = len(results)
        if num_kept or results.num_dropped:
            message = "Resuming %s: %d answers are kept; %d error or torn rows are dropped"
            logger.info(message, target, num_kept, results.num_dropped)
        batch = _Batch(read, results, num_lines)
        if num_requests == num_kept:
            batch.record_bad_lines()
        else:
            # With the first run's seed, repeats of a prompt would repeat its samples.
            with AsyncLLMEngine(replace(args, seed=(args.seed + num_kept) % 2**64)) as engine:
                loop.run(batch.run(engine, options))
        if batch.stopped_by:
            message = "Stopped with %d of %d rows in %s; the same command resumes"
            logger.warning(message, len(results), num_lines, target)
            return 128 + batch.stopped_by
        results.settle()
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
            lines_by_key[entry.key] = entry.line
    if resume:
        results.resume(lines_by_key)
    return num_lines, len(lines_by_key)


def _settings_keys(args: AsyncEngineArgs, options: ServerArgs) -> tuple[str, str]:
    """The key for new rows, and the one that releases wrote before images' options counted.

    Only settings that are not the default count, so a new one leaves old files valid. Images'
    options count even when unset: a row without them is an old one, made under any.
    """
    settings = {"model": args.model} | {
        name: value
        for given, names in ((args, _ENGINE_SETTINGS), (options, _REQUEST_SETTINGS))
        for name in names
        if (value := getattr(given, name)) != getattr(type(given)(), name)
    }
    for name, value in settings.items():
        if name in ("model", "tokenizer", "generation_config") and os.path.isdir(value):
            settings[name] = os.path.realpath(value)
        elif name == "chat_template" and os.path.isfile(value):
            settings[name] = read_text(value, "the chat template")
    images = {"mm_processor_kwargs": args.mm_processor_kwargs or {}}
    return digest(settings | images, num_bytes=4), digest(settings, num_bytes=4)


class _Batch:
    def __init__(
        self, read: Callable[[], Iterator[Request | BadLine]], results: Results, num_lines: int
    ) -> None:
        self._results, self._num_lines = results, num_lines
        self._entries = (entry for entry in read() if entry.line not in results)
        self._logged_at = time.monotonic()
        self.num_errors = 0
        self.stopped_by: signal.Signals | None = None

    def record_bad_lines(self) -> None:
        """For a batch with nothing else left, which needs no model."""
        with self._begin():
            if next(self._requests(), None):
                raise RuntimeError("the input changed while it was read; run the command again")

    async def run(self, engine: AsyncLLMEngine, options: ServerArgs) -> None:
        """Twice what the engine runs at once keeps it full, and no more of the input is held."""
        service, requests = Service(engine, options), self._requests()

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
                self._results.add_bad_line(entry)
                self._count(entry.line, entry.message)

    async def _answer(self, service: Service, engine: AsyncLLMEngine, request: Request) -> None:
        try:
            self._results.add_reply(request, await service.reply(request.url, request.body))
            self._count(request.line)
        except ApiError as error:
            if engine.errored:
                raise RuntimeError(
                    f"the engine failed with {len(self._results)} of {self._num_lines} rows "
                    f"written, and the same command resumes: {error}"
                ) from None
            self._results.add_refusal(request, error)
            self._count(request.line, str(error))

    def _count(self, line: int, error: str | None = None) -> None:
        if error is not None:
            self.num_errors += 1
            self._bar.set_postfix(errors=self.num_errors, refresh=False)
            if self.num_errors <= _MAX_ERRORS_LOGGED:
                logger.warning("Line %d: %s", line, error)
        self._bar.update()
        if self._bar.disable and time.monotonic() > self._logged_at + _LOG_PERIOD_SECONDS:
            self._logged_at = time.monotonic()
            message = "%d of %d rows are done, with %d errors"
            logger.info(message, len(self._results), self._num_lines, self.num_errors)
