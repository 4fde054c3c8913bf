"""`/v1/chat/completions`."""

from collections.abc import Sequence

from ferrule.api.outputs import CompletionOutput
from ferrule.frontend.events import Event, Finish
from ferrule.text.messages import message_text
from ferrule.text.replies.pieces import Arguments, CallStart, Reasoning, Text

from .. import costs
from ..prepared import PreparedRequest, prepare_chat
from ..protocol import ChatBody
from ..replies import Context, Handler, Json, Samples
from .choices import Choice, ChoicesReply, check_stream_options, event


class ChatCompletions(Handler[ChatBody]):
    """OpenAI's Chat Completions: answer a conversation."""

    BODY = ChatBody

    def prepare(self) -> "ChatReply":
        context, reply_id = self.context, f"chatcmpl-{self.context.request_id}"
        check_stream_options(self.body)
        prepared = prepare_chat(
            context.intake, context.account, reply_id, self.body, reserves_room=True
        )
        return ChatReply(context, prepared, self.body, reply_id)


class ChatReply(ChoicesReply):
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, context: Context, prepared: PreparedRequest, body: ChatBody, reply_id: str
    ) -> None:
        super().__init__(context, prepared, body, reply_id)
        self._num_top = body.top_logprobs or 0
        self._shows_reasoning = body.include_reasoning is not False
        last, begins_a_turn = body.messages[-1], body.add_generation_prompt is not False
        self._role = context.intake.args.response_role if begins_a_turn else last["role"]
        self._echo = message_text(last) if body.echo and last["role"] == self._role else ""
        costs.charge_text(context.account, "messages", len(self._role) + len(self._echo), self._n)

    def whole(self, samples: Samples) -> Json:
        return super().whole(samples) | self._prompt_fields(self.requests[0])

    def _first_frame(self, choice: Choice) -> bytes:
        """The role comes with the first token, so that clients time that token truly."""
        delta = {"role": self._role, "content": ""}
        fields = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        if len(self._choices) > 1 or not (about_prompt := self._prompt_fields(choice.request)):
            return self._frame(choice, fields)
        return event(self._chunk_head | {"choices": [fields]} | about_prompt)

    def _chunk_choice(
        self, choice: Choice, sample: CompletionOutput, events: Sequence[Event]
    ) -> Json:
        delta = self._delta(choice, events)
        reason = events[-1].reason if events and isinstance(events[-1], Finish) else None
        fields: Json = {
            "index": choice.index,
            "delta": delta,
            "logprobs": None,
            "finish_reason": reason,
            "stop_reason": sample.stop_reason,
        }
        if choice.is_new and self._echo:
            delta["content"] = self._echo + delta.get("content", "")
        if self._returns_ids:
            fields["token_ids"] = sample.token_ids
        if sample.logprobs is not None:
            fields["logprobs"] = self._logprobs.for_chat(
                sample.token_ids, sample.logprobs, self._num_top
            )
        return fields

    def _whole_choice(
        self, choice: Choice, sample: CompletionOutput, events: Sequence[Event]
    ) -> Json:
        fields = self._chunk_choice(choice, sample, events)
        delta = fields.pop("delta")
        for call in delta.get("tool_calls", ()):
            del call["index"]
        empty = {"content": None if delta else "", "refusal": None, "reasoning": None}
        return fields | {"message": {"role": self._role} | empty | delta}

    def _delta(self, choice: Choice, events: Sequence[Event]) -> Json:
        """Only the fields that have something new."""
        delta: Json = {}
        calls: dict[int, Json] = {}
        for each in events:
            match each:
                case Text():
                    delta["content"] = delta.get("content", "") + each.text
                case Reasoning() if self._shows_reasoning:
                    text = delta.get("reasoning", "") + each.text
                    delta["reasoning"] = delta["reasoning_content"] = text
                case CallStart(name, call_id):
                    call = {"id": call_id, "type": "function"}
                    calls[choice.num_calls] = call | {"function": {"name": name, "arguments": ""}}
                    choice.num_calls += 1
                case Arguments(text):
                    begun = calls.setdefault(choice.num_calls - 1, {"function": {"arguments": ""}})
                    begun["function"]["arguments"] += text
        if calls:
            delta["tool_calls"] = [{"index": index} | call for index, call in calls.items()]
        return delta
