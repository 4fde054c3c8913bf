"""The engine, one step at a time."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from ferrule.cluster.startup import has_worker_processes
from ferrule.frontend import startup
from ferrule.frontend.assembly import OutputAssembler
from ferrule.frontend.checked_params import CheckedParams
from ferrule.frontend.inputs import Submission
from ferrule.frontend.loaded_model import LoadedModel
from ferrule.frontend.pooling.offline import run_parts
from ferrule.frontend.pooling.parts import Finished, Part
from ferrule.frontend.profiling import Profiler
from ferrule.scheduling.control import Control, Status
from ferrule.scheduling.interface import AnyEngine
from ferrule.scheduling.pooling import AnyPoolingEngine
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.prompts import PromptType, require

from .engine_args import EngineArgs, model_name
from .lora import LoRARequest
from .metrics import Metric, RequestMetrics, engine_metrics
from .outputs import RequestOutput
from .sampling_params import SamplingParams
from .training import TrainingMethods


class LLMEngine(LoadedModel, TrainingMethods):
    """Add requests, then call `step` until none is unfinished. For one thread at a time."""

    def __init__(self, engine_args: EngineArgs) -> None:
        args = replace(engine_args)  # checks what was assigned since
        with startup.logged(args):
            core, self._inputs = startup.start(args)
        self._profiler = Profiler(args)
        self._open_core: AnyEngine | None = core
        self._busy_pid: int | None = None
        self._release = weakref.finalize(self, core.close)
        self._release.atexit = False  # the system takes the memory back sooner
        self._args, self._info, self._control = args, core.info, Control(weakref.proxy(core))
        self._labels = {"model_name": model_name(args), "engine": "0"}
        self._metrics = None if args.disable_log_stats else RequestMetrics()
        self._outputs = OutputAssembler(self._inputs.tokenizer, self._metrics)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
    ) -> str:
        """Queue a request, or raise `ValueError` and change nothing."""
        if arrival_time is not None:
            arrival_time = checks.number("arrival_time", arrival_time, 0, checks.INT64_MAX)
        submission = self._prepare(
            request_id,
            prompt,
            params,
            priority=priority,
            lora_request=lora_request,
            tokenization_kwargs=tokenization_kwargs,
        )
        self._submit(submission, arrival_time)
        return request_id

    def step(self) -> list[RequestOutput]:
        """The outputs that one step gives. If the step fails, all requests are dropped."""
        core = self._core
        with self._all_or_nothing():
            if updates := core.step():
                outputs, stopped = self._outputs.process(updates)
                for request_id, index in stopped:
                    core.abort(request_id, index)
                return outputs
        if self._outputs:
            self._status.check()
        return []

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no further output. Unknown ids are ignored."""
        core = self._core
        listed = [request_ids] if isinstance(request_ids, str) else request_ids
        if not isinstance(listed, Iterable):
            raise checks.invalid("request_ids", request_ids, "a string, or a list of them")
        for request_id in [checks.text("a request id", each, may_be_empty=True) for each in listed]:
            with self._all_or_nothing():
                core.abort(request_id)
                self._outputs.abort(request_id)

    def has_unfinished_requests(self) -> bool:
        return bool(self._outputs)

    def get_num_unfinished_requests(self) -> int:
        return len(self._outputs)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return require(self._inputs.tokenizer, "get_tokenizer()").wrapped

    def reset_prefix_cache(self) -> bool:
        """Forget all cached prefixes. Refused, with False, while any request is unfinished."""
        return self._core.reset_prefix_cache()

    def start_profile(self, profile_prefix: str | None = None) -> None:
        """Start PyTorch's profiler. It needs `profiler_config`."""
        self._profiler.start(profile_prefix)

    def stop_profile(self) -> None:
        """Write the trace, which Perfetto opens."""
        self._profiler.stop()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now, and not with its first request. Raises `ValueError`."""
        self._inputs.adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Whether it was loaded. Its open requests finish, and the next one reads it again."""
        return self._inputs.adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        """The ids of the adapters that are kept in the host's memory."""
        return self._inputs.adapters.ids()

    def get_metrics(self) -> list[Metric]:
        """Counters and gauges; without `disable_log_stats`, histograms of requests too."""
        metrics = engine_metrics(self._core.stats(), self._info.num_blocks, dict(self._labels))
        return metrics + (self._metrics.snapshot(dict(self._labels)) if self._metrics else [])

    def close(self) -> None:
        """Drop all requests, and give back the model's and the cache's memory."""
        self._outputs.clear()
        self._open_core = None
        self._release()
        self._inputs.grammars.close()
        self._inputs.adapters.clear()
        self._profiler.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _core(self) -> AnyEngine:
        if self._open_core is None:
            raise RuntimeError("this engine is closed; create a new one")
        return self._open_core

    @property
    def _status(self) -> Status:
        return self._control.status

    @property
    def _has_worker_processes(self) -> bool:
        return self._args.data_parallel_size > 1 or has_worker_processes(self._args)

    def _steer(self, action: str, /, **arguments: Any) -> Any:
        self._core  # noqa: B018 - it raises once the engine is closed
        try:
            return getattr(self._control, action)(**arguments)
        except KeyboardInterrupt:  # as in a step
            self._drop_requests()
            raise
        finally:
            self._outputs.set_weight_version(self._status.weight_version)

    def _prepare(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | CheckedParams,
        **options: Any,
    ) -> Submission:
        """All that can refuse a request, so that a batch is checked before any of it is queued."""
        self._status.check()
        submission = self._inputs.prepare(request_id, prompt, params, **options)
        if request_id in self._outputs:
            raise InputError(f"request id {request_id!r} is in use; pass a new one", "request_id")
        self._core.check(submission.request)
        return submission

    def _pool(self, parts: Iterable[Part]) -> Iterator[Finished]:
        inputs, core = self._inputs.require_pooling("pooling"), self._core
        assert isinstance(core, AnyPoolingEngine)
        return run_parts(core, inputs, parts)

    def _submit(self, submission: Submission, arrival_time: float | None = None) -> None:
        with self._all_or_nothing():
            self._core.add(submission.request)
            self._outputs.add(submission, arrival_time)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An interrupt or a fork can land between any two lines. Only an empty engine is sound."""
        outer, self._busy_pid = self._busy_pid, os.getpid()
        try:
            if outer not in (None, self._busy_pid):  # a thread of the parent's was in here
                outer = None
                self._drop_requests()
            yield
        except BaseException:
            self._drop_requests()
            raise
        finally:
            self._busy_pid = outer

    def _drop_requests(self) -> None:
        self._outputs.clear()
        if self._open_core:
            self._open_core.clear()
