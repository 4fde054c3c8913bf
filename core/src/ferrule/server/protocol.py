"""The neutral requests: their fields and types. Ranges are checked as for the Python API.

Chat templates read the messages and tools of Chat Completions, so that body is the neutral chat
too, and the other protocols translate theirs into it.
"""

import re
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from ferrule.text import checks

from .errors import ApiError
from .other_fields import check_other_fields


class Body(msgspec.Struct, kw_only=True):
    """In all of these, null stands for the default."""

    IGNORED: ClassVar[tuple[str, ...]] = ()
    """Fields of its protocol that have nothing to decide here."""

    model: str | None = None


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Body, kw_only=True):
    """The fields that go to `SamplingParams` under the same name."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: int | None = None
    routed_experts_prompt_start: int | None = None


class Extensions(Sampling, kw_only=True):
    """The fields that every protocol takes, as in vLLM."""

    stream: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    request_id: str | None = None
    structured_outputs: dict[str, Any] | None = None


class Generation(Extensions, kw_only=True):
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class CompletionBody(Generation, kw_only=True):
    prompt: str | list[Any]
    max_tokens: int | UnsetType | None = UNSET
    """Here null is the rest of the context, and the default is 16."""
    logprobs: int | bool | None = None


class ChatBody(Generation, kw_only=True):
    messages: list[Any]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class TranslatedBody(Extensions, kw_only=True):
    """The fields that go from another protocol to a `ChatBody` under the same name."""

    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class DeferredTool(dict[str, Any]):
    """One of a chat's tools that can be called, and is not in the list that the template gets."""


class TokenizeBody(ChatBody, kw_only=True):
    """A chat's fields, so that the same body gives the same ids on both routes."""

    messages: list[Any] | None = None  # type: ignore[assignment]
    prompt: str | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Any]


_Body = TypeVar("_Body", bound=Body)


def read_body(given: object, kind: type[_Body]) -> _Body:
    if not isinstance(given, dict):
        raise ApiError.malformed(f"the request must be a JSON object, not {checks.show(given)}")
    check_other_fields(given, (*kind.__struct_fields__, *kind.IGNORED))
    if issubclass(kind, Generation) and isinstance(options := given.get("stream_options"), dict):
        check_other_fields(options, StreamOptions.__struct_fields__)
    try:
        return msgspec.convert(given, kind, strict=False)  # 16.0 and "16" pass for 16, as in vLLM
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise ApiError.malformed(f"the request is malformed: {error}", named and named[1]) from None
