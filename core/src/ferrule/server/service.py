"""The API without HTTP: a body goes in, and a reply, a stream of events or an error comes out."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.engine_args import model_names
from ferrule.api.feed import Feed
from ferrule.api.grammars import MAX_CHECKERS
from ferrule.text import checks
from ferrule.text.chat import has_images
from ferrule.text.checks import InputError
from ferrule.utils import random_uuid

from . import tokens
from .args import ServerArgs
from .bodies import parse_json
from .chat import ChatReply
from .completions import CompletionReply
from .constraints import may_be_constrained
from .errors import ApiError
from .intake import Intake
from .protocol import ChatBody, CompletionBody, DetokenizeBody, Generation, TokenizeBody, read_body
from .replies import DONE, Json, Outputs, Reply, event

_Result = TypeVar("_Result")

_ROUTES: dict[str, tuple[Any, Callable[..., Reply | Json]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/tokenize": (TokenizeBody, tokens.tokenize),
    "/detokenize": (DetokenizeBody, tokens.detokenize),
}
_MAX_ID_CHARS = 256
# Larger bodies queue for a thread of their own, so they never keep a small one waiting.
_LARGE_BODY_BYTES = 2**18
# More than this at once, as for a reader that has paused, would hold up the other streams.
_MAX_INLINE_TOKENS = 256


class EventSink(Protocol):
    """Where a stream goes. Its methods wait while the reader is behind."""

    def begin(self, reply_id: str) -> Awaitable[None]: ...

    def write(self, frames: bytes) -> Awaitable[None]: ...

    def end(self, frames: bytes) -> Awaitable[None]: ...


class Service:
    """Parsing, templates and tokenising run in threads, so streams flow meanwhile."""

    PATHS = tuple(_ROUTES)

    def __init__(self, engine: AsyncLLMEngine, args: ServerArgs) -> None:
        self.engine, self.args = engine, args
        self.intake = Intake(engine, args)
        self.model_names = [*model_names(engine._args), *self.intake.adapters]
        self._created = int(time.time())
        self._num_open = 0
        self._threads = ThreadPoolExecutor(4, "ferrule-request")
        self._large_thread = ThreadPoolExecutor(1, "ferrule-large-request")
        self._grammar_threads = ThreadPoolExecutor(MAX_CHECKERS, "ferrule-constrained-request")

    def model_cards(self) -> list[Json]:
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "ferrule",
            "root": self.engine._args.model,
            "parent": None,
            "max_model_len": self.engine.max_model_len,
        }
        cards = {name: {"id": name} | card for name in self.model_names}
        for name, adapter in self.intake.adapters.items():
            parent = adapter.base_model_name or self.model_names[0]
            cards[name] |= {"root": adapter.path, "parent": parent}
        return [cards[name] for name in self.model_names]

    def find_model(self, name: str | None) -> str:
        if name and name not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            message = f"the model {checks.show(name)} does not exist; this server has {served}"
            raise ApiError(404, message, "model")
        return name or self.model_names[0]

    async def reply(self, path: str, body: object, request_id: str | None = None) -> Json:
        """As `answer`, for a body that is parsed already and asks for no stream."""
        try:
            data = msgspec.json.encode(body)
        except (TypeError, ValueError) as error:
            raise ApiError.malformed(f"the request is not valid JSON in UTF-8: {error}") from None
        reply = await self.answer(path, data, request_id)
        assert reply is not None
        return reply

    async def answer(
        self, path: str, data: bytes, request_id: str | None = None, sink: EventSink | None = None
    ) -> Json | None:
        """The reply, or None if it went to `sink`. Cancelling this aborts the request.

        Raises only `ApiError`, and only before a stream has begun.
        """
        arrival_time = time.time()
        try:
            with self._places(1):
                threads = self._large_thread if len(data) > _LARGE_BODY_BYTES else self._threads
                reply = await _run(threads, lambda: self._prepare(path, data, request_id))
                if isinstance(reply, tuple):
                    reply = await _run(*reply)
                if not isinstance(reply, Reply):
                    return reply
                self._check_room_for(len(reply.submissions))
                with self._places(len(reply.submissions) - 1):
                    return await self._generate(reply, arrival_time, sink)
        except Exception as error:
            raise ApiError.of(error) from None

    def _prepare(
        self, path: str, data: bytes, request_id: str | None
    ) -> Reply | Json | tuple[ThreadPoolExecutor, Callable[[], Reply | Json]]:
        """What may wait for an image, an adapter or a grammar is left to other threads."""
        if path not in _ROUTES:
            raise ApiError(404, f"{checks.show(path)} is not one of {', '.join(_ROUTES)}")
        kind, handle = _ROUTES[path]
        given = parse_json(data, self.args.max_json_depth, self.args.max_json_values)
        body = read_body(given, kind)
        model = self.find_model(body.model)
        generates = isinstance(handle, type)
        names = (_request_id(request_id, body), model) if generates else ()
        make = partial(handle, self.intake, body, *names)
        if isinstance(body, ChatBody) and has_images(body.messages):
            return self.engine._image_threads, make
        adapter = self.intake.adapters.get(model)
        if generates and adapter and not self.intake.inputs.adapters.is_loaded(adapter):
            return self.engine._adapter_thread, make
        return (self._grammar_threads, make) if generates and may_be_constrained(body) else make()

    async def _generate(
        self, reply: Reply, arrival_time: float, sink: EventSink | None
    ) -> Json | None:
        if reply.is_streamed and sink is None:
            raise InputError("stream=true needs an HTTP connection; leave it out", "stream")
        feed = self.engine._submit(reply.submissions, arrival_time)
        try:
            if sink and reply.is_streamed:
                await _stream(reply, feed, sink, self._threads)
                return None
            await feed.wait_until_finished()
        finally:
            self.engine._dispatcher.abort(feed)
        return await _run(self._threads, lambda: reply.whole(feed.take()))

    def _check_room_for(self, num_prompts: int) -> None:
        """A 429 would have the client try for ever."""
        if num_prompts > self.args.max_queued_requests:
            raise InputError(
                f"the request has {num_prompts} prompts and the whole queue holds "
                f"{self.args.max_queued_requests}; split it, or raise --max-queued-requests",
                "prompt",
            )

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._num_open + count > self.args.max_queued_requests:
            raise ApiError(
                429,
                f"{self._num_open + count} prompts would be waiting or running and the limit is "
                f"{self.args.max_queued_requests}; try again later, or raise --max-queued-requests",
            )
        self._num_open += count
        try:
            yield
        finally:
            self._num_open -= count


async def _stream(reply: Reply, feed: Feed, sink: EventSink, threads: ThreadPoolExecutor) -> None:
    await sink.begin(reply.id)
    try:
        while True:
            outputs = await feed.next()
            if _count_tokens(outputs) <= _MAX_INLINE_TOKENS:
                frames = reply.frames(outputs)
            else:
                frames = await _run(threads, partial(reply.frames, outputs))
            if not feed.requests:
                break
            await sink.write(frames)
        frames += reply.ending()
    except Exception as error:
        frames = event(ApiError.of(error).body()) + DONE
    await sink.end(frames)


def _count_tokens(outputs: Outputs) -> int:
    count = 0
    for _, output in outputs:
        count += len(output.prompt_logprobs or ())
        for sample in output.outputs:
            count += len(sample.token_ids)
    return count


def _run(threads: ThreadPoolExecutor, work: Callable[[], _Result]) -> Awaitable[_Result]:
    return asyncio.get_running_loop().run_in_executor(threads, work)


def _request_id(from_header: str | None, body: Generation) -> str:
    request_id = from_header or body.request_id or random_uuid()
    if len(request_id) > _MAX_ID_CHARS:
        raise checks.invalid("request_id", request_id, f"at most {_MAX_ID_CHARS} characters")
    return request_id
