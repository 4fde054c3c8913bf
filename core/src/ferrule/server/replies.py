"""What completions and chat share. A whole reply's choice is a stream's only chunk."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from ferrule.api.outputs import CompletionOutput, PromptLogprobs, RequestOutput
from ferrule.frontend.inputs import Submission
from ferrule.text.checks import InputError

from .budget import Account
from .costs import OutputMeter
from .errors import ApiError
from .intake import Intake
from .logprobs import LogprobWriter
from .protocol import Generation, StreamOptions

Json = dict[str, Any]
Outputs = list[tuple[int, RequestOutput]]
"""Each with the place of its prompt in the request."""

DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % _encode(data)


@dataclass(slots=True)
class Prompt:
    """What is known of a prompt from its request's first output on."""

    token_ids: list[int]
    logprobs: PromptLogprobs | None
    num_cached_tokens: int


@dataclass(slots=True)
class Choice:
    """What a choice has sent so far."""

    index: int
    position: int
    prompt: Prompt
    is_new: bool = True
    num_tokens: int = 0
    text_offset: int = 0


class Reply(ABC):
    """Making one checks the request and tokenises its prompts, which may take long."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    submissions: list[Submission]
    meter: OutputMeter

    def __init__(self, intake: Intake, body: Generation, request_id: str, model: str) -> None:
        if body.stream_options not in (None, StreamOptions()) and not body.stream:
            raise InputError("stream_options needs stream=true; leave it out", "stream_options")
        args, options = intake.args, body.stream_options or StreamOptions()
        self.id = f"{self.ID_PREFIX}-{request_id}"
        self.is_streamed = bool(body.stream)
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._chunk_head = self._head | {"object": self.CHUNK_OBJECT}
        self._frame_start = b'data: %b,"choices":[' % _encode(self._chunk_head)[:-1]
        is_forced = args.enable_force_include_usage
        self._ends_with_usage = is_forced or options.include_usage
        self._always_has_usage = is_forced or (
            options.include_usage and options.continuous_usage_stats
        )
        self._has_cache_details = args.enable_prompt_tokens_details
        self._returns_ids = body.return_token_ids or not intake.tokenizer
        self._returns_prompt_ids = body.return_token_ids
        self._returns_prompt_logprobs = body.prompt_logprobs is not None
        as_ids = body.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(
            intake.tokenizer, as_ids=args.return_tokens_as_token_ids if as_ids is None else as_ids
        )
        self._n = body.n or 1
        self._prompts: dict[int, Prompt] = {}
        self._choices: dict[int, Choice] = {}

    def _accept(self, intake: Intake, account: Account, submissions: list[Submission]) -> None:
        self.submissions = submissions
        self.meter = OutputMeter(account, submissions, intake.max_model_len, self.is_streamed)

    def whole(self, outputs: Outputs) -> Json:
        choices = [
            self._whole_choice(self._choice(position, output, sample), sample)
            for position, output in sorted(outputs, key=lambda each: each[0])
            for sample in output.outputs
        ]
        return self._head | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def frames(self, outputs: Outputs) -> bytes:
        """The hot path: it runs for every streamed token."""
        frames = []
        for position, output in outputs:
            for sample in output.outputs:
                choice = self._choice(position, output, sample)
                if choice.is_new:
                    frames.append(self._opening(choice))
                frames.append(self._frame(choice, self._chunk_choice(choice, sample)))
        return b"".join(frames)

    def ending(self) -> bytes:
        if not self._ends_with_usage:
            return DONE
        return event(self._chunk_head | {"choices": [], "usage": self._usage()}) + DONE

    @abstractmethod
    def _chunk_choice(self, choice: Choice, sample: CompletionOutput) -> Json:
        """Also brings `choice` up to date."""

    def _whole_choice(self, choice: Choice, sample: CompletionOutput) -> Json:
        return self._chunk_choice(choice, sample)

    def _opening(self, choice: Choice) -> bytes:
        return b""

    def _frame(self, choice: Choice, fields: Json) -> bytes:
        if not self._always_has_usage:
            return b"%b%b]}\n\n" % (self._frame_start, _encode(fields))
        usage = _usage(len(choice.prompt.token_ids), choice.num_tokens)
        return b'%b%b],"usage":%b}\n\n' % (self._frame_start, _encode(fields), _encode(usage))

    def _choice(self, position: int, output: RequestOutput, sample: CompletionOutput) -> Choice:
        if sample.error:
            raise ApiError(500, f"the reply could not be finished: {sample.error}")
        index = position * self._n + sample.index
        if index not in self._choices:
            first = Prompt(
                output.prompt_token_ids, output.prompt_logprobs, output.num_cached_tokens
            )
            prompt = self._prompts.setdefault(position, first)
            self._choices[index] = Choice(index, position, prompt)
        return self._choices[index]

    def _usage(self) -> Json:
        prompts = self._prompts.values()
        usage = _usage(
            sum(len(prompt.token_ids) for prompt in prompts),
            sum(choice.num_tokens for choice in self._choices.values()),
        )
        if self._has_cache_details:
            num_cached = sum(prompt.num_cached_tokens for prompt in prompts)
            usage["prompt_tokens_details"] = {"cached_tokens": num_cached}
        return usage


def _usage(num_prompt_tokens: int, num_new_tokens: int) -> Json:
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_new_tokens,
        "total_tokens": num_prompt_tokens + num_new_tokens,
    }
