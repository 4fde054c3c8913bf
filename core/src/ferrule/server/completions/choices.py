"""What completions and chat share. A whole reply's choice is a stream's only chunk."""

import base64
import io
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ferrule.api.outputs import CompletionOutput
from ferrule.frontend.assembly import OpenRequest
from ferrule.frontend.events import Event, EventReader
from ferrule.text.checks import InputError
from ferrule.text.replies.pieces import Text

from ..errors import ApiError
from ..prepared import PreparedRequest
from ..protocol import Generation, StreamOptions
from ..replies import Context, Json, Reply, Samples, encode, sample_failure
from .logprobs import LogprobWriter, for_prompt

_DONE = b"data: [DONE]\n\n"
_TEXT = "\0"  # holds a text's place in a frame


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def check_stream_options(body: Generation) -> None:
    if body.stream_options not in (None, StreamOptions()) and not body.stream:
        raise InputError("stream_options needs stream=true; leave it out", "stream_options")


@dataclass(slots=True)
class Choice:
    """What a choice has sent so far."""

    index: int
    position: int
    request: OpenRequest
    reader: EventReader
    is_new: bool = True
    text_offset: int = 0
    num_calls: int = 0
    around_text: tuple[bytes, bytes] | None = None
    """The two ends of a frame that has only text, once such frames differ in nothing else."""


class ChoicesReply(Reply):
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    ID_FIELD: ClassVar[str] = "id"

    def __init__(
        self, context: Context, prepared: PreparedRequest, body: Generation, reply_id: str
    ) -> None:
        super().__init__(prepared, reply_id)
        args, tokenizer = context.intake.args, context.intake.tokenizer
        options = body.stream_options or StreamOptions()
        self._head = {self.ID_FIELD: self.id, "created": int(time.time()), "model": context.model}
        self._chunk_head = self._head | {"object": self.CHUNK_OBJECT}
        self._frame_start = b'data: %b,"choices":[' % encode(self._chunk_head)[:-1]
        is_forced = args.enable_force_include_usage
        self._ends_with_usage = is_forced or options.include_usage
        self._always_has_usage = is_forced or (
            options.include_usage and options.continuous_usage_stats
        )
        self._keeps_alive = args.sse_keep_alive_interval > 0
        self._has_cache_details = args.enable_prompt_tokens_details
        self._returns_ids = body.return_token_ids or not tokenizer
        self._returns_prompt_ids = body.return_token_ids
        self._returns_prompt_logprobs = body.prompt_logprobs is not None
        as_ids = body.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(
            tokenizer, as_ids=args.return_tokens_as_token_ids if as_ids is None else as_ids
        )
        self._has_versions = args.enable_training_routes
        self._n = body.n or 1
        self._choices: dict[int, Choice] = {}

    def whole(self, samples: Samples) -> Json:
        choices = []
        for position, sample in sorted(samples, key=lambda each: each[0]):
            if sample.error:
                raise sample_failure(sample)
            choice = self._begin(position, sample)
            fields = self._whole_choice(choice, sample, choice.reader.read(sample))
            choices.append(fields | self._trainers_fields(choice, sample))
        return self._head | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def frames(self, samples: Samples) -> bytes:
        frames: list[bytes] = []
        for position, sample in samples:
            choice = self._choices.get(position * self._n + sample.index)
            choice = choice or self._begin(position, sample)
            events = choice.reader.read(sample)
            if choice.around_text and len(events) == 1 and type(only := events[0]) is Text:
                frames.append(encode(only.text).join(choice.around_text))
            else:
                frames.append(self._full_frames(choice, sample, events))
        return b"".join(frames)

    def keep_alive(self) -> bytes:
        """A comment, and only if asked for: simple clients take every line for a chunk."""
        return b": keep-alive\n\n" if self._keeps_alive else b""

    def ending(self) -> bytes:
        if not self._ends_with_usage:
            return _DONE
        return event(self._chunk_head | {"choices": [], "usage": self._usage()}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.body()) + _DONE

    @abstractmethod
    def _chunk_choice(
        self, choice: Choice, sample: CompletionOutput, events: Sequence[Event]
    ) -> Json:
        """A choice's first chunk is the one for which it `is_new`."""

    def _whole_choice(
        self, choice: Choice, sample: CompletionOutput, events: Sequence[Event]
    ) -> Json:
        return self._chunk_choice(choice, sample, events)

    def _first_frame(self, choice: Choice) -> bytes:
        return b""

    def _begin(self, position: int, sample: CompletionOutput) -> Choice:
        index = position * self._n + sample.index
        choice = Choice(index, position, self.requests[position], self._new_reader(position))
        return self._choices.setdefault(index, choice)

    def _full_frames(
        self, choice: Choice, sample: CompletionOutput, events: Sequence[Event]
    ) -> bytes:
        if sample.error:
            raise sample_failure(sample)
        fields = self._chunk_choice(choice, sample, events)
        if sample.finish_reason:
            fields |= self._trainers_fields(choice, sample)
        if not choice.is_new:
            return self._frame(choice, fields)
        frames = self._first_frame(choice) + self._frame(choice, fields)
        choice.is_new = False
        if not (self._returns_ids or self._always_has_usage or sample.logprobs is not None):
            blank = CompletionOutput(sample.index, _TEXT, [], None, None)
            frame = self._frame(choice, self._chunk_choice(choice, blank, [Text(_TEXT)]))
            before, _, after = frame.rpartition(encode(_TEXT))
            choice.around_text = before, after
        return frames

    def _frame(self, choice: Choice, fields: Json) -> bytes:
        if not self._always_has_usage:
            return b"%b%b]}\n\n" % (self._frame_start, encode(fields))
        so_far = choice.reader.usage
        usage = _usage(so_far.num_prompt_tokens, so_far.num_output_tokens)
        return b'%b%b],"usage":%b}\n\n' % (self._frame_start, encode(fields), encode(usage))

    def _trainers_fields(self, choice: Choice, sample: CompletionOutput) -> Json:
        """Of a sample that has ended."""
        fields: Json = {}
        if self._has_versions:
            fields["weight_version"] = choice.request.weight_version
            fields["first_weight_version"] = choice.request.first_weight_version
        if sample.routed_experts is not None:
            np.save(file := io.BytesIO(), sample.routed_experts, allow_pickle=False)
            fields["routed_experts"] = base64.b64encode(file.getbuffer()).decode()
        return fields

    def _prompt_fields(self, request: OpenRequest) -> Json:
        fields: Json = {}
        if self._returns_prompt_ids:
            fields["prompt_token_ids"] = request.prompt_ids()
        if self._returns_prompt_logprobs:
            fields["prompt_logprobs"] = for_prompt(request.prompt_logprobs())
        return fields

    def _usage(self) -> Json:
        choices = [choice.reader.usage for choice in self._choices.values()]
        prompts = {choice.position: choice.reader.usage for choice in self._choices.values()}
        usage = _usage(
            sum(each.num_prompt_tokens for each in prompts.values()),
            sum(each.num_output_tokens for each in choices),
        )
        if self._has_cache_details:
            num_cached = sum(each.num_cached_tokens for each in prompts.values())
            usage["prompt_tokens_details"] = {"cached_tokens": num_cached}
        if num_reasoning := sum(each.num_reasoning_tokens for each in choices):
            usage["completion_tokens_details"] = {"reasoning_tokens": num_reasoning}
        return usage


def _usage(num_prompt_tokens: int, num_new_tokens: int) -> Json:
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_new_tokens,
        "total_tokens": num_prompt_tokens + num_new_tokens,
    }
