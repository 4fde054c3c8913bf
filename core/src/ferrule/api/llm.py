"""Offline generation and pooling: vLLM's `LLM`."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Self, TypeVar

import numpy as np
from tqdm import tqdm

from ferrule._garbage import few_full_collections
from ferrule._locks import ForkSafe
from ferrule.frontend.chat_messages import add_messages
from ferrule.frontend.checked_params import CheckedParams
from ferrule.frontend.inputs import Submission
from ferrule.frontend.model_config import ModelConfig
from ferrule.scheduling.control import Status
from ferrule.text import checks
from ferrule.text.chat import Message
from ferrule.text.checks import InputError
from ferrule.text.prompts import PromptType, list_prompts

from .beam_search import Beams, BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from .engine_args import EngineArgs
from .llm_engine import LLMEngine
from .llm_pooling import PoolingMethods
from .lora import LoRARequest
from .metrics import Metric
from .outputs import RequestOutput
from .sampling_params import RequestOutputKind, SamplingParams
from .training import TrainingMethods

_Result = TypeVar("_Result")


class LLM(PoolingMethods, TrainingMethods):
    """A model, loaded and ready. The keywords are those of `EngineArgs`.

    `close`, the end of a `with` block, or dropping the last reference gives its memory back.
    Calls from several threads take turns.
    """

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:
        engine_args.setdefault("disable_log_stats", True)
        self.llm_engine = LLMEngine(EngineArgs(checks.path("model", model), **engine_args))
        self._request_ids = map(str, itertools.count())
        self._turn = ForkSafe()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**{field.name: getattr(engine_args, field.name) for field in fields(EngineArgs)})

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, none runs.

        Without `sampling_params`, the model's generation_config.json supplies the defaults.
        """
        listed = list_prompts(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = _one_each("sampling_params", sampling_params, len(listed))
        adapters = _one_each("lora_request", lora_request, len(listed))
        priorities = _one_each("priority", 0 if priority is None else priority, len(listed))

        checked: dict[int, CheckedParams] = {}  # by identity, as many prompts may share one

        def prepare(index: int) -> Submission:
            if id(given := params[index]) not in checked:
                check = self.llm_engine._inputs.check_params
                checked[id(given)] = check(given, RequestOutputKind.FINAL_ONLY)
            return self.llm_engine._prepare(
                next(self._request_ids),
                listed[index],
                checked[id(given)],
                priority=priorities[index],
                lora_request=adapters[index],
                tokenization_kwargs=tokenization_kwargs,
            )

        with self._turn, few_full_collections():
            return self._run(_for_each("prompt", len(listed), prepare), use_tqdm)

    @few_full_collections()
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them.

        A sample's `text` is as the model wrote it, and its `message` has that parsed.
        """
        listed = checks.items("messages", messages)
        conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]

        def render(index: int) -> PromptType:
            return self.llm_engine._inputs.chat(
                conversations[index],
                template=chat_template,
                content_format=chat_template_content_format,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                template_kwargs=chat_template_kwargs,
                processor_kwargs=mm_processor_kwargs,
            )

        prompts = _for_each("conversation", len(conversations), render)
        outputs = self.generate(
            prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request
        )
        add_messages(self.llm_engine._inputs, outputs, chat_template, tools)
        return outputs

    def beam_search(
        self,
        prompts: PromptType | Iterable[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations of each prompt. It takes twice that many logprobs."""
        if not isinstance(params, BeamSearchParams):
            raise checks.invalid("params", params, "a BeamSearchParams")
        params, listed, engine = replace(params), list_prompts(prompts), self.llm_engine
        if 0 <= (most := self.model_config.max_logprobs) < 2 * params.beam_width:
            limit = f"at most half of max_logprobs, which is {most} (raise that for wider beams)"
            raise checks.invalid("beam_width", params.beam_width, limit)
        at_once = len(listed) or 1 if concurrency_limit is None else concurrency_limit
        checks.integer("concurrency_limit", at_once, 1)
        adapters = _one_each("lora_request", lora_request, len(listed))
        priorities = _one_each("priority", 0 if priority is None else priority, len(listed))
        one_token = SamplingParams(
            temperature=0,
            max_tokens=1,
            logprobs=2 * params.beam_width,
            ignore_eos=params.ignore_eos,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

        def prepare(index: int) -> tuple[Submission, Beams]:
            options = {"priority": priorities[index], "lora_request": adapters[index]}
            given = engine._prepare(next(self._request_ids), listed[index], one_token, **options)
            first = BeamSearchSequence(given.request.prompt_ids.tolist(), [], adapters[index])
            return given, Beams(first, params, given.request.stop_token_ids, engine.max_model_len)

        with self._turn, few_full_collections():
            searches = _for_each("prompt", len(listed), prepare)
            for start in range(0, len(searches), at_once):
                for _ in tqdm(range(params.max_tokens), "Beam search", disable=not use_tqdm):
                    if not self._advance_beams(searches[start : start + at_once]):
                        break
        if tokenizer := engine._inputs.tokenizer:
            for beam in (beam for _, beams in searches for beam in beams.ended):
                beam.text = tokenizer.wrapped.decode(
                    beam.tokens, skip_special_tokens=params.skip_special_tokens
                )
        return [BeamSearchOutput(beams.ended) for _, beams in searches]

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self.llm_engine.get_tokenizer()

    @property
    def model_config(self) -> ModelConfig:
        return self.llm_engine.model_config

    def start_profile(self, profile_prefix: str | None = None) -> None:
        """Start PyTorch's profiler. It needs `profiler_config`."""
        with self._turn:
            self.llm_engine.start_profile(profile_prefix)

    def stop_profile(self) -> None:
        """Write the trace, which Perfetto opens."""
        with self._turn:
            self.llm_engine.stop_profile()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.llm_engine._inputs.default_params()

    def reset_prefix_cache(self) -> bool:
        with self._turn:
            return self.llm_engine.reset_prefix_cache()

    def get_metrics(self) -> list[Metric]:
        """Counters and gauges; with `disable_log_stats=False`, histograms of requests too."""
        with self._turn:
            return self.llm_engine.get_metrics()

    def close(self) -> None:
        with self._turn:
            self.llm_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _status(self) -> Status:
        return self.llm_engine._status

    @property
    def _has_worker_processes(self) -> bool:
        return self.llm_engine._has_worker_processes

    def _steer(self, action: str, /, **arguments: Any) -> Any:
        with self._turn:
            return self.llm_engine._steer(action, **arguments)

    def _advance_beams(self, searches: list[tuple[Submission, Beams]]) -> bool:
        """Give each open beam one token. Whether any was open."""
        submissions = []
        for given, beams in searches:
            for beam in beams.open:
                prompt_ids, request_id = np.array(beam.tokens, np.int32), next(self._request_ids)
                request = replace(given.request, request_id=request_id, prompt_ids=prompt_ids)
                self.llm_engine._core.check(request)
                submissions.append(replace(given, request=request))
        samples = [output.outputs[0] for output in self._run(submissions, use_tqdm=False)]
        if failed := next((each for each in samples if each.finish_reason == "error"), None):
            raise RuntimeError(f"a beam could not go on: {failed.error}")
        rows = (row for sample in samples for row in sample.logprobs or ())
        for _, beams in searches:
            beams.advance(itertools.islice(rows, len(beams.open)))
        return bool(submissions)

    def _run(
        self, submissions: list[Submission], use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        engine, tally = self.llm_engine, self.llm_engine._outputs
        samples_before, tokens_before = tally.num_finished_samples, tally.num_tokens
        total = sum(submission.request.n for submission in submissions)
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        bar = make_bar(total=total, desc="Generating", unit="sample") if use_tqdm else None
        outputs: dict[str, RequestOutput] = {}
        try:
            with engine._all_or_nothing():
                for submission in submissions:
                    engine._submit(submission)
                while engine.has_unfinished_requests():
                    for output in engine.step():
                        outputs[output.request_id] = output
                    if bar is not None and tally.num_finished_samples > samples_before:
                        _show_rate(bar, tally.num_tokens - tokens_before)
                        bar.update(tally.num_finished_samples - samples_before)
                        samples_before = tally.num_finished_samples
        finally:
            if bar is not None:
                bar.close()
        return [outputs[submission.request.request_id] for submission in submissions]


def _show_rate(bar: Any, num_tokens: int) -> None:
    if seconds := bar.format_dict["elapsed"]:
        bar.set_postfix_str(f"{num_tokens / seconds:,.1f} tokens/s", refresh=False)


def _one_each(name: str, given: Any, num_prompts: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * num_prompts
    if len(given) != num_prompts:
        raise InputError(
            f"{name} has {len(given)} entries for {num_prompts} prompts; pass one for each", name
        )
    return given


def _for_each(what: str, count: int, make: Callable[[int], _Result]) -> list[_Result]:
    """In a batch, an error says which one it is about."""
    results = []
    for index in range(count):
        try:
            results.append(make(index))
        except ValueError as error:
            if count > 1:
                error.args = (f"{what} {index}: {error}",)
            raise
    return results
