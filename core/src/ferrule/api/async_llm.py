"""Generation for asyncio programs: vLLM's `AsyncLLMEngine`."""

import asyncio
import copy
import logging
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from ferrule.cluster.engine_process import EngineProcess
from ferrule.frontend.assembly import OutputAssembler
from ferrule.frontend.awaitable import awaitable
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.inputs import InputProcessor, Submission
from ferrule.frontend.loaded_model import LoadedModel
from ferrule.frontend.model_defaults import ModelDefaults
from ferrule.frontend.output_stream import EngineDeadError, OutputStream
from ferrule.frontend.pooling.online import run_parts
from ferrule.frontend.pooling.parts import Finished, Part
from ferrule.frontend.startup import check_template_file, load_tokenizer, logged, pin_revisions
from ferrule.scheduling.engine import check_fit
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.prompts import PromptType, require

from .engine_args import AsyncEngineArgs, EngineArgs, model_name
from .lora import LoRARequest
from .metrics import Metric, RequestMetrics, engine_metrics
from .outputs import RequestOutput
from .pooling_outputs import PoolingOutput, PoolingRequestOutput
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams
from .training import AsyncTrainingMethods

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

# A longer text takes more than a millisecond to tokenise, which other streams would notice.
_MAX_INLINE_CHARS = 2048
_MAX_INLINE_ENTRIES = 256  # likewise, of a list in `SamplingParams`
_LISTS = ("stop", "stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words")
_IMAGE_THREADS = 32  # they mostly wait for hosts
_GRAMMAR_THREADS = 16  # so that a grammar that is known already passes those that wait for a trial


@dataclass(slots=True)
class _Call:
    """One `generate`. It can be aborted while its prompt is still being tokenised."""

    stream: OutputStream | None = None
    is_aborted: bool = False


class AsyncLLMEngine(LoadedModel, AsyncTrainingMethods):
    """The model runs in a process of its own. Creating this waits until the model is ready."""

    def __init__(self, engine_args: EngineArgs) -> None:
        if engine_args.distributed_executor_backend == "external_launcher":
            raise InputError(
                "'external_launcher' is for LLM and LLMEngine, which run in the caller's process; "
                "leave distributed_executor_backend out",
                "distributed_executor_backend",
            )
        given = {field.name: getattr(engine_args, field.name) for field in fields(engine_args)}
        with logged(engine_args):
            check_template_file(engine_args)
            args = self._args = pin_revisions(AsyncEngineArgs(**given))
            process = EngineProcess(args)
            try:
                defaults, tokenizer = ModelDefaults.load(args), load_tokenizer(args)
                self._info = process.wait_until_ready()
                self._inputs = InputProcessor(args, self._info, tokenizer, defaults)
            except BaseException:
                process.stop()
                process.channel.close()
                raise
        self._metrics = None if args.disable_log_stats else RequestMetrics()
        self._dispatcher = Dispatcher(process, OutputAssembler(tokenizer, self._metrics))
        self._release = weakref.finalize(self, self._dispatcher.close)
        self._calls: dict[str, _Call] = {}
        self._image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "ferrule-image")
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, "ferrule-grammar")
        self._adapter_thread = ThreadPoolExecutor(1, "ferrule-adapter")

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        """The last two are vLLM's. There is no loop to start here, and no usage is reported."""
        return cls(engine_args)

    @property
    def errored(self) -> bool:
        """Whether the engine has failed or was shut down."""
        return self._dispatcher.failure is not None

    is_stopped = errored

    @property
    def is_running(self) -> bool:
        return not self.errored

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs merge if the caller falls behind. Cancelling or closing this aborts the request.

        Raises `ValueError` for bad input, and `EngineDeadError`.
        """
        if checks.text("request_id", request_id) in self._calls:
            raise InputError(f"request id {request_id!r} is in use; pass a new one", "request_id")
        arrival_time = time.time()
        prepare = partial(
            self._inputs.prepare,
            request_id,
            prompt,
            sampling_params,
            priority=priority,
            lora_request=lora_request,
            tokenization_kwargs=tokenization_kwargs,
        )
        call = self._calls[request_id] = _Call()
        try:
            if isinstance(prompt, Mapping) and prompt.get("multi_modal_data") is not None:
                submission = await asyncio.wrap_future(self._image_threads.submit(prepare))
            elif lora_request is not None and not self._inputs.adapters.is_loaded(lora_request):
                submission = await asyncio.wrap_future(self._adapter_thread.submit(prepare))
            elif getattr(sampling_params, "structured_outputs", None):
                submission = await asyncio.wrap_future(self._grammar_threads.submit(prepare))
            elif _is_long(prompt) or _has_long_list(sampling_params):
                submission = await asyncio.to_thread(prepare)
            else:
                submission = prepare()
            stream = call.stream = self._submit([submission], arrival_time)
            if call.is_aborted:
                self._dispatcher.abort(stream)
            while not (output := await stream.next()).finished:
                yield output
        finally:
            del self._calls[request_id]
            if call.stream:
                self._dispatcher.abort(call.stream)
        yield output  # with its id free again

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """A pooling model's one output for the prompt. Cancelling this aborts the request."""
        inputs = self._inputs.require_pooling("encode")
        parts = inputs.parts("prompt", [prompt], pooling_params, tokenization_kwargs)
        (done,) = await self._pool(parts, lambda done: done)
        for row, token_ids in done.split(by_token=inputs.recipe.is_by_token):
            yield PoolingRequestOutput(request_id, PoolingOutput(row), token_ids)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each gives one more output, whose `finish_reason` is "abort". Unknown ids are ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if call := self._calls.get(each):
                call.is_aborted = True
                if call.stream:
                    self._dispatcher.abort(call.stream)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, with or without `await`."""
        return self._callers_tokenizer

    def get_metrics(self) -> list[Metric]:
        """Counters and gauges; without `disable_log_stats`, histograms of requests too."""
        labels = {"model_name": model_name(self._args), "engine": "0"}
        metrics = engine_metrics(self._dispatcher.stats(), self._info.num_blocks, labels)
        return metrics + (self._metrics.snapshot(labels) if self._metrics else [])

    async def check_health(self) -> None:
        if failure := self._dispatcher.failure:
            raise EngineDeadError(failure)

    async def reset_prefix_cache(self) -> bool:
        """Forget all cached prefixes. Refused, with False, while any request is unfinished."""
        return await self._dispatcher.reset_prefix_cache()

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now, and not with its first request. Raises `ValueError`."""
        await asyncio.wrap_future(
            self._adapter_thread.submit(self._inputs.adapters.add, lora_request)
        )
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Whether it was loaded. Its open requests finish, and the next one reads it again."""
        return self._inputs.adapters.remove(lora_id)

    async def list_loras(self) -> set[int]:
        """The ids of the adapters that are kept in the host's memory."""
        return self._inputs.adapters.ids()

    def shutdown(self) -> None:
        """End the engine's process. Unfinished requests raise `EngineDeadError`.

        The end of a `with` block, dropping the last reference and the program's exit do this too.
        """
        self._release()
        self._inputs.grammars.close()
        self._inputs.adapters.clear()

    shutdown_background_loop = shutdown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @cached_property
    def _callers_tokenizer(self) -> Any:
        """A copy: a call with `truncation=True` changes a tokenizer, and ours works in threads."""
        tokenizer = require(self._inputs.tokenizer, "get_tokenizer()")
        return awaitable(copy.deepcopy(tokenizer.wrapped))

    def _submit(self, submissions: Sequence[Submission], arrival_time: float) -> OutputStream:
        """Queues all of them, or raises and queues none."""
        for submission in submissions:
            check_fit(submission.request, self._info)
        if self._args.enable_log_requests:
            for submission in submissions:
                _log_request(submission, self._args.max_log_len, submission is submissions[0])
        return self._dispatcher.submit(submissions, arrival_time)

    async def _pool(
        self,
        parts: Sequence[Part],
        consume: Callable[[Finished], _Result],
        threads: ThreadPoolExecutor | None = None,
    ) -> list[_Result]:
        inputs, began, reason = self._inputs.require_pooling("pooling"), time.monotonic(), "error"
        try:
            results = await run_parts(self._dispatcher, inputs, parts, consume, threads)
            reason = "stop"
        except asyncio.CancelledError:
            reason = "abort"
            raise
        finally:
            if self._metrics:
                self._metrics.count_pooling_call(reason, time.monotonic() - began)
        return results


def _is_long(prompt: object) -> bool:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return isinstance(text, str) and len(text) > _MAX_INLINE_CHARS


def _has_long_list(params: object) -> bool:
    lists = (getattr(params, name, None) for name in _LISTS)
    return any(isinstance(each, Sized) and len(each) > _MAX_INLINE_ENTRIES for each in lists)


def _log_request(submission: Submission, max_len: int | None, is_first: bool) -> None:
    """Prompts that come together share their parameters."""
    request = submission.request
    prompt = (submission.prompt_text or request.prompt_ids.tolist())[:max_len]
    params = submission.params if is_first else "with the same parameters"
    logger.info("Request %r: prompt %r, %s", request.request_id, prompt, params)
