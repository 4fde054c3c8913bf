"""`/v1/completions`."""

from dataclasses import replace
from typing import Any

from msgspec import UNSET

from ferrule.api.outputs import CompletionOutput
from ferrule.text.checks import InputError

from .constraints import read_constraint
from .intake import Intake
from .logprobs import Position, for_prompt
from .protocol import CompletionBody
from .replies import Choice, Json, Reply

_DEFAULT_MAX_TOKENS = 16


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, intake: Intake, body: CompletionBody, request_id: str, model: str) -> None:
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
        params = intake.params(
            body,
            max_tokens,
            read_constraint(body),
            logprobs=body.logprobs,
            **({} if self._returns_prompt_logprobs else scoring),
        )
        prompts = _list_prompts(body.prompt)
        self.submissions = intake.submissions(self.id, body, prompts, params, num_reserved)
        if body.echo or self._returns_prompt_ids or self._returns_prompt_logprobs:
            requests = [submission.request for submission in self.submissions]
            sizes = (len(r.prompt_ids) * (1 + (r.prompt_logprobs or 0)) for r in requests)
            intake.check_copies("n", params.n, sum(sizes))
        self._echoes = self._prompt_texts(intake, body) if body.echo else None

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

    def _prompt_texts(self, intake: Intake, body: CompletionBody) -> list[str]:
        """As they were sent, unless they were ids or may have been cut."""
        texts = []
        for submission in self.submissions:
            text = None if body.truncate_prompt_tokens else submission.prompt_text
            if text is None and intake.tokenizer:
                text = intake.tokenizer.decode(submission.request.prompt_ids.tolist())
            texts.append(text or "")
        return texts


def _list_prompts(prompt: str | list[Any]) -> list[Json]:
    """A string, token ids, or a list of either."""
    if prompt == []:
        raise InputError("prompt is an empty list; it needs at least one token", "prompt")
    listed = prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
    return [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} for each in listed]
