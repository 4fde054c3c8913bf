"""`/v1/completions`."""

from dataclasses import replace
from typing import Any

from msgspec import UNSET

from ferrule.api.outputs import CompletionOutput
from ferrule.text.checks import InputError

from . import costs
from .budget import Account
from .constraints import read_constraint
from .intake import Intake
from .logprobs import Position, for_prompt
from .protocol import CompletionBody
from .replies import Choice, Json, Reply

_DEFAULT_MAX_TOKENS = 16


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(
        self, intake: Intake, account: Account, body: CompletionBody, request_id: str, model: str
    ) -> None:
        super().__init__(intake, body, request_id, model)
        self._only_scores = bool(body.echo) and body.max_tokens == 0
        max_tokens: int | None
        if body.max_tokens is UNSET:
            max_tokens, num_reserved = _DEFAULT_MAX_TOKENS, 0
        elif body.max_tokens is None:
            max_tokens, num_reserved = intake.inputs.defaults.sampling.get("max_tokens"), 0
        else:  # the engine draws at least one token, which scoring then drops
            max_tokens, num_reserved = 1 if self._only_scores else body.max_tokens, body.max_tokens

        scoring = {"prompt_logprobs": body.logprobs} if body.echo else {}
        prompts = _list_prompts(body.prompt)
        params = intake.params(
            account,
            body,
            len(prompts),
            max_tokens,
            read_constraint(body),
            logprobs=body.logprobs,
            **({} if self._returns_prompt_logprobs else scoring),
        )
        with intake.turn(account):
            listed = map(_as_prompt, prompts)
            submissions = intake.submissions(account, self.id, body, listed, params, num_reserved)
        for submission in submissions:
            costs.charge_prompt_in_reply(
                account,
                submission,
                intake.tokenizer,
                with_ids=bool(self._returns_prompt_ids),
                num_copies=self._n,
            )
        self._accept(intake, account, submissions)
        self._echoes = self._prompt_texts(intake, account, body) if body.echo else None

    def _chunk_choice(self, choice: Choice, sample: CompletionOutput) -> Json:
        if self._only_scores:
            nothing: Any = None if sample.logprobs is None else []
            sample = replace(sample, text="", token_ids=[], logprobs=nothing, stop_reason=None)
            sample.finish_reason = "length"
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
            self._add_prompt(choice, fields)
            choice.is_new = False
        choice.num_tokens += len(sample.token_ids)
        return fields

    def _add_prompt(self, choice: Choice, fields: Json) -> None:
        if self._echoes:
            fields["text"] = self._echoes[choice.position] + fields["text"]
        if self._returns_prompt_ids:
            fields["prompt_token_ids"] = choice.prompt.token_ids
        if self._returns_prompt_logprobs:
            fields["prompt_logprobs"] = for_prompt(choice.prompt.logprobs)

    def _write_logprobs(
        self, choice: Choice, token_ids: list[int], positions: list[Position | None]
    ) -> Json:
        if self._echoes and choice.is_new:
            assert choice.prompt.logprobs
            token_ids = choice.prompt.token_ids + token_ids
            positions = choice.prompt.logprobs + positions
        written, choice.text_offset = self._logprobs.for_completion(
            token_ids, positions, choice.text_offset
        )
        return written

    def _prompt_texts(self, intake: Intake, account: Account, body: CompletionBody) -> list[str]:
        """As they were sent, unless they were ids or may have been cut."""
        texts, tokenizer = [], intake.tokenizer
        for submission in self.submissions:
            text = None if body.truncate_prompt_tokens else submission.prompt_text
            token_ids = submission.request.prompt_ids
            num_chars = costs.count_chars(token_ids, tokenizer) if text is None else len(text)
            costs.charge_text(account, "echo", num_chars, self._n)
            if text is None and tokenizer:
                text = tokenizer.decode(token_ids.tolist())
            texts.append(text or "")
        return texts


def _list_prompts(prompt: str | list[Any]) -> list[Any]:
    """A string, token ids, or a list of either."""
    if prompt == []:
        raise InputError("prompt is an empty list; it needs at least one token", "prompt")
    return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


def _as_prompt(given: Any) -> Json:
    return {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
