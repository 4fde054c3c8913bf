"""`/v1/chat/completions`."""

from ferrule.api.outputs import CompletionOutput
from ferrule.text import checks
from ferrule.text.chat import message_text
from ferrule.text.checks import InputError

from .intake import Intake
from .logprobs import for_prompt
from .protocol import ChatBody
from .replies import Choice, Json, Outputs, Prompt, Reply, event


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, intake: Intake, body: ChatBody, request_id: str, model: str) -> None:
        super().__init__(intake, body, request_id, model)
        _refuse_tool_calls(body)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs=true", "top_logprobs")
        self._num_top = body.top_logprobs or 0
        limits = (body.max_completion_tokens, body.max_tokens)
        asked = next((limit for limit in limits if limit is not None), None)
        params = intake.params(
            body,
            intake.inputs.defaults.sampling.get("max_tokens") if asked is None else asked,
            logprobs=self._num_top if body.logprobs else None,
        )
        prompts = [intake.render(body)]
        self.submissions = intake.submissions(self.id, body, prompts, params, asked or 0)

        last = body.messages[-1]
        begins_a_turn = body.add_generation_prompt is not False
        self._role = intake.args.response_role if begins_a_turn else last["role"]
        self._echo = message_text(last) if body.echo and last["role"] == self._role else ""
        intake.check_copies("n", params.n, len(self._echo))

    def whole(self, outputs: Outputs) -> Json:
        return super().whole(outputs) | self._prompt_fields(self._prompts[0])

    def _opening(self, choice: Choice) -> bytes:
        """The role comes with the first token, so that clients time that token truly."""
        delta = {"role": self._role, "content": ""}
        fields = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        if len(self._choices) > 1 or not (about_prompt := self._prompt_fields(choice.prompt)):
            return self._frame(choice, fields)
        return event(self._chunk_head | {"choices": [fields]} | about_prompt)

    def _chunk_choice(self, choice: Choice, sample: CompletionOutput) -> Json:
        fields: Json = {
            "index": choice.index,
            "delta": {"content": self._echo + sample.text if choice.is_new else sample.text},
            "logprobs": None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if self._returns_ids:
            fields["token_ids"] = sample.token_ids
        if sample.logprobs is not None:
            fields["logprobs"] = self._logprobs.for_chat(
                sample.token_ids, sample.logprobs, self._num_top
            )
        choice.is_new = False
        choice.num_tokens += len(sample.token_ids)
        return fields

    def _whole_choice(self, choice: Choice, sample: CompletionOutput) -> Json:
        fields = self._chunk_choice(choice, sample)
        message = {"role": self._role, **fields.pop("delta"), "refusal": None, "reasoning": None}
        return fields | {"message": message}

    def _prompt_fields(self, prompt: Prompt) -> Json:
        fields: Json = {}
        if self._returns_prompt_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if self._returns_prompt_logprobs:
            fields["prompt_logprobs"] = for_prompt(prompt.logprobs)
        return fields


def _refuse_tool_calls(body: ChatBody) -> None:
    """With `tool_choice="none"` the tools only go to the template, and that works."""
    if body.tool_choice not in (None, "none", "auto"):
        raise checks.unsupported("tool_choice", body.tool_choice, "tool calling")
    if body.tools and body.tool_choice != "none":
        raise InputError(
            "tools needs tool calling, which Ferrule does not support; leave it out, or send "
            'tool_choice="none" to only show the tools to the model',
            "tools",
        )
