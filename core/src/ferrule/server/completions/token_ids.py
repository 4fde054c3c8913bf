"""Tokens in and tokens out: `/v1/chat/completions/render` and `/inference/v1/generate`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, cast

import msgspec

from ferrule.api.outputs import CompletionOutput
from ferrule.frontend.events import Event
from ferrule.text import checks
from ferrule.worker.protocol import Image

from .. import costs
from ..constraints import read_constraint
from ..other_fields import check_other_fields
from ..prepared import PreparedRequest, prepare_prompts
from ..protocol import Body, ChatBody, CompletionBody, Sampling, StreamOptions, read_body
from ..replies import Context, Handler, Json, Samples
from ..tools import check_tools
from .choices import Choice, ChoicesReply, check_stream_options, event
from .logprobs import for_token_ids

_SAMPLING = [name for name in Sampling.__struct_fields__ if name != "model"]
_PARAMETERS = (*_SAMPLING, "max_tokens", "logprobs", "structured_outputs")
_ABOUT_TEXT = ("output_kind", "detokenize")
_PASSED_ON = ("model", "stream", "stream_options", "cache_salt", "priority")


class Features(msgspec.Struct):
    """A prompt's images, as `Render` gave them. They take the places of the image tokens."""

    kwargs_data: dict[str, list[str]]


class GenerateBody(Body, kw_only=True):
    token_ids: list[Any]
    sampling_params: dict[str, Any] | None = None
    features: Features | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    request_id: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: int | None = None
    return_token_ids: bool | None = None
    output_mode: str | None = None
    content_parts: list[Any] | None = None


class Render(Handler[ChatBody]):
    """Turn a request of Chat Completions into one of `/inference/v1/generate`."""

    BODY = ChatBody

    def prepare(self) -> Json:
        body, intake, account = self.body, self.context.intake, self.context.account
        check_tools(body)
        if body.tool_choice not in (None, "auto", "none"):
            raise checks.unsupported("tool_choice", body.tool_choice, "a forced call in /render")
        with intake.turn(account):
            prompt = intake.render(account, body)
        limits = (body.max_completion_tokens, body.max_tokens)
        max_tokens = next((limit for limit in limits if limit is not None), None)
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        constraint, request_id = read_constraint(body), self.context.request_id
        params = intake.params(account, body, 1, max_tokens, constraint, logprobs=logprobs)
        (only,) = intake.submissions(account, request_id, body, [prompt], params, max_tokens or 0)
        costs.charge_tokens(account, len(only.request.prompt_ids))

        sampling = _given(body, _SAMPLING) | {"max_tokens": max_tokens, "logprobs": logprobs}
        if constraint:
            fields = asdict(constraint.params).items()
            sampling["structured_outputs"] = {k: x for k, x in fields if x not in (None, False)}
        urls = (prompt.get("multi_modal_data") or {}).get("image", [])
        costs.charge_text(account, "messages", sum(map(len, urls)))
        return _given(body, (*_PASSED_ON, "mm_processor_kwargs")) | {
            "request_id": request_id,
            "token_ids": only.request.prompt_ids.tolist(),
            "features": _features(only.request.images, urls),
            "sampling_params": sampling,
        }


class Generate(Handler[GenerateBody]):
    """Continue some token ids, and give token ids."""

    BODY = GenerateBody
    request: CompletionBody

    def __init__(self, context: Context, body: GenerateBody) -> None:
        super().__init__(context, body)
        checks.choice("output_mode", body.output_mode or "tokens", ["tokens"])
        if body.content_parts:
            raise checks.unsupported("content_parts", body.content_parts, "media but in features")
        given = body.sampling_params or {}
        check_other_fields(given, (*_PARAMETERS, *_ABOUT_TEXT))
        fields = {name: given.get(name) for name in _PARAMETERS}
        fields |= msgspec.to_builtins(_given(body, (*_PASSED_ON, "return_token_ids")))
        self.request = read_body(fields | {"prompt": []}, CompletionBody)

    @property
    def has_images(self) -> bool:
        return self.body.features is not None

    def prepare(self) -> "GenerateReply":
        body, request = self.body, self.request
        intake, account, reply_id = (
            self.context.intake,
            self.context.account,
            self.context.request_id,
        )
        check_stream_options(request)
        asked = cast(int | None, request.max_tokens)
        params = intake.params(
            account,
            request,
            1,
            intake.inputs.defaults.sampling.get("max_tokens") if asked is None else asked,
            read_constraint(request),
            logprobs=request.logprobs,
            detokenize=bool(request.stop or request.structured_outputs),
        )
        prompt = {
            "prompt_token_ids": body.token_ids,
            "multi_modal_data": body.features and body.features.kwargs_data,
            "mm_processor_kwargs": body.mm_processor_kwargs,
        }
        with intake.turn(account):
            submissions = intake.submissions(
                account, reply_id, request, [prompt], params, asked or 0
            )
        prepared = prepare_prompts(intake, account, request, submissions, num_copies=1)
        return GenerateReply(self.context, prepared, request, reply_id)


class GenerateReply(ChoicesReply):
    OBJECT, CHUNK_OBJECT = "generation", "generation.chunk"
    ID_FIELD = "request_id"

    def __init__(
        self, context: Context, prepared: PreparedRequest, body: CompletionBody, reply_id: str
    ) -> None:
        super().__init__(context, prepared, body, reply_id)
        self._returns_ids, self._num_top = True, int(body.logprobs or 0)

    def whole(self, samples: Samples) -> Json:
        return super().whole(samples) | self._prompt_fields(self.requests[0])

    def _chunk_choice(
        self, choice: Choice, sample: CompletionOutput, events: Sequence[Event]
    ) -> Json:
        ids, positions = sample.token_ids, sample.logprobs
        return {
            "index": choice.index,
            "token_ids": ids,
            "logprobs": None if positions is None else for_token_ids(ids, positions, self._num_top),
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }

    def _first_frame(self, choice: Choice) -> bytes:
        about_prompt = len(self._choices) == 1 and self._prompt_fields(choice.request)
        return event(self._chunk_head | {"choices": []} | about_prompt) if about_prompt else b""


def _given(body: Body, names: Sequence[str]) -> Json:
    return {name: value for name in names if (value := getattr(body, name)) is not None}


def _features(images: Sequence[Image], urls: Sequence[str]) -> Json | None:
    """Where vLLM has its processor's tensors, these have the URLs. Truncation drops the first."""
    if not images:
        return None
    spans = [(int(image.positions[0]), int(image.positions[-1]) + 1) for image in images]
    return {
        "mm_hashes": {"image": [image.digest.hex() for image in images]},
        "mm_placeholders": {"image": [{"offset": a, "length": b - a} for a, b in spans]},
        "kwargs_data": {"image": urls[-len(images) :]},
    }
