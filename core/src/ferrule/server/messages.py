"""A chat choice's text as the fields of a message: reasoning, content and tool calls."""

from ferrule.api.outputs import CompletionOutput
from ferrule.text.replies.pieces import Arguments, CallStart, Reasoning, Text

from .replies import Json
from .reply_plan import ReplyPlan


class MessageWriter:
    def __init__(self, plan: ReplyPlan, *, shows_reasoning: bool) -> None:
        self.reader, self._shows_reasoning = plan.reader(), shows_reasoning
        self._num_calls = 0

    def delta(self, sample: CompletionOutput) -> Json:
        """Only the fields that have something new."""
        delta: Json = {}
        for piece in self.reader.add(sample):
            match piece:
                case Reasoning(text) if self._shows_reasoning:
                    text = delta.get("reasoning", "") + text
                    delta["reasoning"] = delta["reasoning_content"] = text
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case CallStart(name, call_id):
                    call = {"index": self._num_calls, "id": call_id, "type": "function"}
                    call["function"] = {"name": name, "arguments": ""}
                    delta.setdefault("tool_calls", []).append(call)
                    self._num_calls += 1
                case Arguments(text):
                    going_on = {"index": self._num_calls - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [going_on])[-1]["function"]["arguments"] += text
        return delta
