"""The API without HTTP: a body goes in, and a reply, a stream of events or an error comes out."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import msgspec

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.engine_args import model_names
from ferrule.frontend.output_stream import OutputStream
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.work import metered
from ferrule.utils import random_uuid

from . import costs
from .args import ServerArgs
from .bodies import check_size, decode_json, measure_json
from .budget import Account, Budget, QueueFullError
from .constraints import may_be_constrained
from .errors import ApiError
from .intake import MAX_LARGE_AT_ONCE, Intake
from .pooling.reply import PoolingReply
from .protocol import Body, read_body
from .replies import Context, Handler, Json, Reply
from .reply_checks import ReplyChecks
from .routes import HANDLERS
from .store import ResponseStore

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Prepared = Reply | PoolingReply | Json | tuple[ThreadPoolExecutor, Callable[[], Any]]
"""Or the threads that must go on with it, and their work."""

_MAX_ID_CHARS = 256
# A larger body is parsed by the threads of large requests, before its cost is known.
_LARGE_BODY_BYTES = 2**18
# More than this at once, as for a reader that has paused, would hold up the other streams.
_MAX_INLINE_TOKENS = 256
# Agents drop a stream that is silent for minutes, and proxies one that is for 60 seconds.
_KEEP_ALIVE_SECONDS = 15.0


class EventSink(Protocol):
    """Where a stream goes. Its methods wait while the reader is behind."""

    def begin(self, reply_id: str) -> Awaitable[None]: ...

    def write(self, frames: bytes) -> Awaitable[None]: ...

    def end(self, frames: bytes, error: ApiError | None) -> Awaitable[None]: ...


class Service:
    """Parsing, templates and tokenising run in threads, so streams flow meanwhile."""

    def __init__(self, engine: AsyncLLMEngine, args: ServerArgs) -> None:
        self.engine, self.args = engine, args
        self.intake = Intake(engine, args)
        self.model_names = [*model_names(engine._args), *self.intake.adapters]
        self._created = int(time.time())
        self.budget = Budget(args, engine.max_model_len)
        self.store = ResponseStore(args.max_stored_bytes)
        self._threads = ThreadPoolExecutor(4, "ferrule-request")
        self._large_threads = ThreadPoolExecutor(MAX_LARGE_AT_ONCE, "ferrule-large-request")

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
        for name in cards.keys() & self.intake.adapters:
            adapter = self.intake.adapters[name]
            parent = adapter.base_model_name or self.model_names[0]
            cards[name] |= {"root": adapter.path, "parent": parent}
        return [cards[name] for name in self.model_names]

    def find_model(self, name: str | None, hosted: tuple[str, ...] = ()) -> str:
        """The served model stands in for one whose name begins as in `hosted`."""
        if name and name not in self.model_names:
            if name.startswith(hosted):
                _note_stand_in(hosted, self.model_names[0])
                return self.model_names[0]
            served = ", ".join(map(repr, self.model_names))
            message = f"the model {checks.show(name)} does not exist; this server has {served}"
            raise ApiError(404, message, "model")
        return name or self.model_names[0]

    async def reply(self, path: str, body: object, request_id: str | None = None) -> Json:
        """As `answer`, for a body that is parsed already and asks for no stream.

        While the queue is full it waits, and holds nothing but the body.
        """
        try:
            data = msgspec.json.encode(body)
        except (TypeError, ValueError) as error:
            raise ApiError.malformed(f"the request is not valid JSON in UTF-8: {error}") from None
        nbytes, num_prompts = 0, 1
        while True:
            with await self.budget.wait_for_room(nbytes, num_prompts) as account:
                try:
                    reply = await self.answer(path, data, request_id, account=account)
                except QueueFullError as error:  # the rest of its cost is unknown, so ask for more
                    nbytes, num_prompts = error.needs
                    nbytes = min(2 * nbytes, self.budget.max_request_bytes)
                else:
                    assert reply is not None
                    return reply

    async def answer(
        self,
        path: str,
        data: bytes,
        request_id: str | None = None,
        sink: EventSink | None = None,
        *,
        account: Account | None = None,
        on_submit: Callable[[Reply], None] | None = None,
    ) -> Json | None:
        """The reply, or None if it went to `sink`. Cancelling this aborts the request.

        A caller that holds more for the request, or holds it longer, brings the `account`.
        Raises only `ApiError`, and only before a stream has begun.
        """
        arrival_time = time.time()
        try:
            with nullcontext(account) if account else Account(self.budget) as account:
                account.hold_places(1)
                threads = self._large_threads if len(data) > _LARGE_BODY_BYTES else self._threads
                prepare = partial(self._prepare, threads, account, path, data, request_id)
                reply = await _run(threads, prepare)
                while isinstance(reply, tuple):
                    reply = await _run(*reply)
                account.free(costs.PARSED_BODY)
                if isinstance(reply, PoolingReply):
                    return await reply.run(self.engine, self._threads_for(account))
                if not isinstance(reply, Reply):
                    return reply
                if on_submit:
                    on_submit(reply)
                return await self._generate(reply, account, arrival_time, sink)
        except Exception as error:
            raise ApiError.of(error) from None

    def _prepare(
        self,
        own_threads: ThreadPoolExecutor,
        account: Account,
        path: str,
        data: bytes,
        request_id: str | None,
    ) -> _Prepared:
        """What is costly, or may wait for an image, an adapter or a grammar, is left to others."""
        if (kind := HANDLERS.get(path)) is None:
            raise ApiError(404, f"{checks.show(path)} is not one of {', '.join(HANDLERS)}")
        self._check_model_serves(kind, path)
        size = measure_json(data)
        check_size(size, self.args.max_json_depth, self.args.max_json_values)
        costs.charge_json(account, size)
        body = read_body(decode_json(data), kind.BODY)
        model = self.find_model(body.model, kind.HOSTED_MODELS)
        request_id = _request_id(request_id, body) if kind.GENERATES or kind.POOLS else ""
        handler = kind(Context(self.intake, self.store, account, size, model, request_id), body)
        request = handler.request
        _attempt(handler, partial(self.intake.charge, account, request, size, kind.GENERATES))
        threads = self._threads_to_prepare(handler)
        prepare = partial(_attempt, handler, partial(self._prepare_or_move, handler))
        return prepare() if threads is own_threads else (threads, prepare)

    def _prepare_or_move(self, handler: Handler[Any]) -> _Prepared:
        try:
            return handler.prepare()
        except costs.BecameLargeError:
            return self._threads_to_prepare(handler), partial(_attempt, handler, handler.prepare)

    def _threads_to_prepare(self, handler: Handler[Any]) -> ThreadPoolExecutor:
        request, adapter = handler.request, self.intake.adapters.get(handler.context.model)
        if handler.has_images:
            return self.engine._image_threads
        if handler.GENERATES and adapter and not self.intake.inputs.adapters.is_loaded(adapter):
            return self.engine._adapter_thread
        if handler.GENERATES and may_be_constrained(request):
            return self.engine._grammar_threads
        return self._threads_for(handler.context.account)

    def _check_model_serves(self, kind: type[Handler[Any]], path: str) -> None:
        try:
            if kind.GENERATES:
                self.intake.inputs.require_generator()
            elif kind.POOLS:
                self.intake.inputs.require_pooling(path)
        except InputError as error:
            raise ApiError(404, str(error)) from None

    def _threads_for(self, account: Account) -> ThreadPoolExecutor:
        return self._large_threads if account.total > costs.LARGE_BYTES else self._threads

    async def _generate(
        self, reply: Reply, account: Account, arrival_time: float, sink: EventSink | None
    ) -> Json | None:
        prepared, abort = reply.prepared, self.engine._dispatcher.abort
        if prepared.is_streamed and sink is None:
            raise InputError("stream=true needs an HTTP connection; leave it out", "stream")
        stream = self.engine._submit(prepared.submissions, arrival_time)
        reply.requests = list(stream.requests)
        stream.count_backlog(prepared.meter.add)
        prepared.meter.on_error = partial(asyncio.get_running_loop().call_soon, abort, stream)
        try:
            if sink and prepared.is_streamed:
                await self._stream(reply, account, stream, sink)
                return None
            await stream.wait_until_finished()
        finally:
            prepared.meter.on_error = None  # or the two would keep each other alive
            abort(stream)
        prepared.meter.check()
        whole = await _run(self._threads_for(account), lambda: reply.whole(stream.take_samples()))
        if prepared.checks:
            await self._check(prepared.checks)
        return whole

    async def _check(self, checks: ReplyChecks) -> None:
        while checks.pending:
            await _run(self.engine._dispatcher.check_threads, checks.run_next)

    async def _stream(
        self, reply: Reply, account: Account, stream: OutputStream, sink: EventSink
    ) -> None:
        await sink.begin(reply.id)
        meter, reply_checks = reply.prepared.meter, reply.prepared.checks
        silence = _Silence(stream, self.args.sse_keep_alive_interval or _KEEP_ALIVE_SECONDS)
        is_scored = reply.prepared.submissions[0].request.prompt_logprobs is not None
        try:
            frames = reply.opening()
            while stream.requests:
                if frames or (silence.is_long and (frames := reply.keep_alive())):
                    silence.is_broken, silence.is_long = True, False
                    await sink.write(frames)
                await stream.wait()
                samples, num_tokens = stream.take_samples(), 0
                if meter.nbytes:
                    meter.check()
                    meter.nbytes = 0
                for _, sample in samples:
                    num_tokens += len(sample.token_ids)
                if num_tokens <= _MAX_INLINE_TOKENS and not is_scored:
                    frames = reply.frames(samples)
                else:
                    frames = await _run(self._threads_for(account), partial(reply.frames, samples))
                if reply_checks:
                    await self._check(reply_checks)
            frames += reply.ending()
        except Exception as caught:
            error = ApiError.of(caught).with_traceback(None)
            await sink.end(reply.failure(error), error)
        else:
            await sink.end(frames, None)
        finally:
            silence.cancel()


class _Silence:
    """Wakes a stream that has written nothing for a while. It costs a token no timer."""

    def __init__(self, stream: OutputStream, max_seconds: float) -> None:
        self.is_broken, self.is_long = True, False
        self._stream, self._period = stream, max_seconds / 2
        self._check()

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        self.is_broken, self.is_long = False, not self.is_broken
        if self.is_long:
            self._stream.wake()
        self._timer = asyncio.get_running_loop().call_later(self._period, self._check)


@cache
def _note_stand_in(hosted: tuple[str, ...], served: str) -> None:
    logger.info("Requests for %s* are answered by %r, and say so", "*, ".join(hosted), served)


def _attempt(handler: Handler[Any], step: Callable[[], _Result]) -> _Result:
    try:
        with metered(partial(costs.charge_steps, handler.context.account)):
            return step()
    except InputError as error:
        raise handler.refusal(ApiError.of(error)) from None


def _run(threads: ThreadPoolExecutor, work: Callable[[], _Result]) -> Awaitable[_Result]:
    return asyncio.get_running_loop().run_in_executor(threads, work)


def _request_id(from_header: str | None, body: Body) -> str:
    request_id = from_header or getattr(body, "request_id", None) or random_uuid()
    if len(request_id) > _MAX_ID_CHARS:
        raise checks.invalid("request_id", request_id, f"at most {_MAX_ID_CHARS} characters")
    return request_id
