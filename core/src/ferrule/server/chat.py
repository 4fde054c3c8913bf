"""`/v1/chat/completions`."""

from collections import defaultdict
from functools import partial

from ferrule.api.outputs import CompletionOutput
from ferrule.text.checks import InputError
from ferrule.text.messages import message_text
from ferrule.text.prompts import require

from . import costs
from .budget import Account
from .intake import Intake
from .logprobs import for_prompt
from .messages import MessageWriter
from .protocol import ChatBody
from .replies import Choice, Json, Outputs, Prompt, Reply, event
from .reply_plan import ReplyPlan
from .tools import with_allowed_tools


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, intake: Intake, account: Account, body: ChatBody, request_id: str, model: str
    ) -> None:
        super().__init__(intake, body, request_id, model)
        tokenizer, body = require(intake.tokenizer, "chat"), with_allowed_tools(body)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs=true", "top_logprobs")
        self._num_top = body.top_logprobs or 0
        limits = (body.max_completion_tokens, body.max_tokens)
        asked = next((limit for limit in limits if limit is not None), None)
        with intake.turn(account):
            prompt = intake.render(body)
        plan = ReplyPlan(intake, account, body, prompt)
        params = intake.params(
            account,
            body,
            1,
            intake.inputs.defaults.sampling.get("max_tokens") if asked is None else asked,
            plan.constraint,
            logprobs=self._num_top if body.logprobs else None,
        )
        (submission,) = intake.submissions(account, self.id, body, [prompt], params, asked or 0)
        with_ids = bool(self._returns_prompt_ids)
        costs.charge_prompt_in_reply(
            account, submission, tokenizer, with_ids=with_ids, num_copies=1
        )

        self._accept(intake, account, [plan.attach(submission)])
        self._writers: dict[int, MessageWriter] | None = None
        if not plan.is_plain:
            shown = body.include_reasoning is not False
            self._writers = defaultdict(partial(MessageWriter, plan, shows_reasoning=shown))

        last = body.messages[-1]
        begins_a_turn = body.add_generation_prompt is not False
        self._role = intake.args.response_role if begins_a_turn else last["role"]
        self._echo = message_text(last) if body.echo and last["role"] == self._role else ""
        costs.charge_text(account, "messages", len(self._role) + len(self._echo), self._n)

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
            "delta": {"content": sample.text},
            "logprobs": None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if self._writers is not None:
            writer = self._writers[choice.index]
            fields["delta"] = writer.delta(sample)
            fields["finish_reason"] = writer.reader.finish_reason
        if choice.is_new and self._echo:
            fields["delta"]["content"] = self._echo + fields["delta"].get("content", "")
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
        delta = fields.pop("delta")
        for call in delta.get("tool_calls", ()):
            del call["index"]
        empty = {"content": None if delta else "", "refusal": None, "reasoning": None}
        return fields | {"message": {"role": self._role} | empty | delta}

    def _prompt_fields(self, prompt: Prompt) -> Json:
        fields: Json = {}
        if self._returns_prompt_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if self._returns_prompt_logprobs:
            fields["prompt_logprobs"] = for_prompt(prompt.logprobs)
        return fields
