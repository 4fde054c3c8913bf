"""`LLM.chat`'s samples as messages, from the same events that the server's protocols write."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ferrule.api.outputs import ChatMessage, CompletionOutput, RequestOutput, ToolCall
from ferrule.text.detokenizer import Detokenizer
from ferrule.text.prompts import require
from ferrule.text.replies.parser import Calling
from ferrule.text.replies.pieces import Arguments, CallEnd, CallStart, Reasoning, Text

from .inputs import InputProcessor
from .replies import ReplyReading


def add_messages(
    inputs: InputProcessor,
    outputs: Sequence[RequestOutput],
    template: str | None,
    tools: Sequence[Any] | None,
) -> None:
    """Give each sample its `message`. Calls are looked for only if there are tools."""
    tokenizer, model_format = require(inputs.tokenizer, "chat"), inputs.model_format(template)
    calling = Calling(dict(map(_name_and_schema, tools))) if tools else None
    for output in outputs:
        thinking = model_format.thinking_after(output.prompt_token_ids)
        reading = ReplyReading(
            tokenizer=tokenizer, model_format=model_format, thinking=thinking, calling=calling
        )
        for sample in output.outputs:
            sample.message = _read(reading, output.prompt_token_ids, sample)


def _read(reading: ReplyReading, prompt_ids: list[int], sample: CompletionOutput) -> ChatMessage:
    if reading.is_plain:
        return ChatMessage(sample.text)
    if kept := reading.marker_ids:  # `text` may lack them, as they are special tokens
        detokenizer = Detokenizer(reading.tokenizer, prompt_ids, kept_ids=kept)
        sample = replace(sample, text=_written(detokenizer, sample))
    message = ChatMessage()
    for piece in reading.reader().add(sample):
        match piece:
            case Text(text):
                message.content += text
            case Reasoning(text):
                message.reasoning += text
            case CallStart(name, call_id):
                message.tool_calls.append(ToolCall(call_id, name))
            case Arguments(text):
                message.tool_calls[-1].arguments += text
            case CallEnd(is_whole):
                message.tool_calls[-1].is_whole = is_whole
    return message


def _written(detokenizer: Detokenizer, sample: CompletionOutput) -> str:
    """The sample's text, without the token or the string that stopped it."""
    if isinstance(stop := sample.stop_reason, str):
        return detokenizer.whole(sample.token_ids).rsplit(stop, 1)[0]
    return detokenizer.whole(sample.token_ids[: -1 if sample.finish_reason == "stop" else None])


def _name_and_schema(tool: Any) -> tuple[str, dict[str, Any]]:
    """transformers takes a function too, and a template a tool in any shape."""
    if callable(tool):
        from transformers.utils import get_json_schema

        tool = get_json_schema(tool)
    function = inner if isinstance(inner := tool.get("function"), Mapping) else tool
    schema = function.get("parameters")
    return str(function.get("name")), dict(schema) if isinstance(schema, Mapping) else {}
