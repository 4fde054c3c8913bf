"""`/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import UNSET

from ferrule.api.outputs import CompletionOutput
from ferrule.frontend.events import Event
from ferrule.text.checks import InputError

from .. import costs
from ..constraints import read_constraint
from ..prepared import PreparedRequest, prepare_prompts
from ..protocol import CompletionBody
from ..replies import Context, Handler, Json
from .choices import Choice, ChoicesReply, check_stream_options
from .logprobs import Position

_DEFAULT_MAX_TOKENS = 16


class Completions(Handler[CompletionBody]):
    """OpenAI's Completions: continue a text, token ids, or a list of either."""

    BODY = CompletionBody

    def prepare(self) -> "CompletionReply":
        body, intake, account = self.body, self.context.intake, self.context.account
        check_stream_options(body)
        max_tokens: int | None
        if body.max_tokens is UNSET:
            max_tokens, num_reserved = _DEFAULT_MAX_TOKENS, 0
        elif body.max_tokens is None:
            max_tokens, num_reserved = intake.inputs.defaults.sampling.get("max_tokens"), 0
        else:  # the engine samples at least one token, which scoring then drops
            max_tokens, num_reserved = 1 if _only_scores(body) else body.max_tokens, body.max_tokens

        is_scored = body.echo and body.prompt_logprobs is None
        prompts = _list_prompts(body.prompt)
        params = intake.params(
            account,
            body,
            len(prompts),
            max_tokens,
            read_constraint(body),
            logprobs=body.logprobs,
            **({"prompt_logprobs": body.logprobs} if is_scored else {}),
        )
        reply_id, listed = f"cmpl-{self.context.request_id}", map(_as_prompt, prompts)
        with intake.turn(account):
            submissions = intake.submissions(account, reply_id, body, listed, params, num_reserved)
        prepared = prepare_prompts(intake, account, body, submissions, num_copies=body.n or 1)
        return CompletionReply(self.context, prepared, body, reply_id)


class CompletionReply(ChoicesReply):
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(
        self, context: Context, prepared: PreparedRequest, body: CompletionBody, reply_id: str
    ) -> None:
        super().__init__(context, prepared, body, reply_id)
        self._only_scores = _only_scores(body)
        self._echoes = self._prompt_texts(context, body) if body.echo else None

    def _chunk_choice(
        self, choice: Choice, sample: CompletionOutput, events: Sequence[Event]
    ) -> Json:
        if self._only_scores:
            nothing: Any = None if sample.logprobs is None else []
            sample = replace(sample, text="", token_ids=[], logprobs=nothing, stop_reason=None)
            sample.finish_reason, choice.reader.usage.num_output_tokens = "length", 0
        fields: Json = {
            "index": choice.index,
            "text": sample.text,
            "logprobs": None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if self._returns_ids:
            fields["token_ids"] = sample.token_ids
        if sample.logprobs is not None:
            fields["logprobs"] = self._write_logprobs(choice, sample.token_ids, [*sample.logprobs])
        if choice.is_new:
            fields |= self._prompt_fields(choice.request)
            if self._echoes:
                fields["text"] = self._echoes[choice.position] + sample.text
        return fields

    def _write_logprobs(
        self, choice: Choice, token_ids: list[int], positions: list[Position | None]
    ) -> Json:
        if self._echoes and choice.is_new:
            token_ids = choice.request.prompt_ids() + token_ids
            positions = (choice.request.prompt_logprobs() or []) + positions
        written, choice.text_offset = self._logprobs.for_completion(
            token_ids, positions, choice.text_offset
        )
        return written

    def _prompt_texts(self, context: Context, body: CompletionBody) -> list[str]:
        """As they were sent, unless they were ids or may have been cut."""
        texts, tokenizer = [], context.intake.tokenizer
        for submission in self.prepared.submissions:
            text = None if body.truncate_prompt_tokens else submission.prompt_text
            token_ids = submission.request.prompt_ids
            num_chars = costs.count_chars(token_ids, tokenizer) if text is None else len(text)
            costs.charge_text(context.account, "echo", num_chars, self._n)
            if text is None and tokenizer:
                text = tokenizer.decode(token_ids.tolist())
            texts.append(text or "")
        return texts


def _only_scores(body: CompletionBody) -> bool:
    return bool(body.echo) and body.max_tokens == 0


def _list_prompts(prompt: str | list[Any]) -> list[Any]:
    """A string, token ids, or a list of either."""
    if prompt == []:
        raise InputError("prompt is an empty list; it needs at least one token", "prompt")
    return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


def _as_prompt(given: Any) -> Json:
    return {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
