"""A chat choice's text as the fields of a message: reasoning, content and tool calls."""

from ferrule.api.outputs import CompletionOutput
from ferrule.text.reasoning import Thinking
from ferrule.text.reply_parser import CallDelta, ReplyParser

from .history import new_call_id
from .replies import Json
from .tools import ToolUse


class MessageWriter:
    def __init__(self, thinking: Thinking, tools: ToolUse | None, *, shows_reasoning: bool) -> None:
        self._parser = ReplyParser(thinking, tools.calling if tools else None)
        self._tools, self._shows_reasoning = tools, shows_reasoning

    def delta(self, sample: CompletionOutput) -> Json:
        """Only the fields that have something new."""
        found = self._parser.add(sample.text, is_last=sample.finished())
        delta: Json = {}
        if found.reasoning and self._shows_reasoning:
            delta["reasoning"] = delta["reasoning_content"] = found.reasoning
        if found.content:
            delta["content"] = found.content
        if tools := self._tools:
            wanted = (call for call in found.calls if tools.is_parallel or not call.index)
            if calls := [_call(call, tools) for call in wanted]:
                delta["tool_calls"] = calls
        return delta

    def finish_reason(self, sample: CompletionOutput) -> str | None:
        if self._tools and self._parser.num_calls and sample.finish_reason == "stop":
            return self._tools.finish_reason
        return sample.finish_reason


def _call(call: CallDelta, tools: ToolUse) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {
        "index": call.index,
        "id": new_call_id(tools.calling.format),
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
