"""A reply as an Anthropic message, or as the events that build one."""

from ferrule.frontend.events import Finish, Usage
from ferrule.text.replies.pieces import CallStart, Reasoning, Text

from ..blocks import Block, BlocksReply, event
from ..errors import ApiError
from ..prepared import PreparedRequest
from ..replies import Json, encode
from ..translation import pack_reasoning

_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_SIGNATURE = "ferrule"  # clients want one, and nothing checks it


def error_body(error: ApiError) -> Json:
    """Claude Code compacts its conversation only after these very words."""
    message = error.message
    if error.overflow:
        message = "prompt is too long: {} tokens > {} maximum".format(*error.overflow)
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: Json = {"type": kind, "message": message}
    if (error.status, error.parameter) == (404, "thread"):  # the SDKs then send all of it again
        fields["details"] = {"error_code": "thread_not_found"}
    return {"type": "error", "error": fields}


class MessageReply(BlocksReply):
    def __init__(
        self,
        prepared: PreparedRequest,
        reply_id: str,
        model: str,
        max_len: int,
        *,
        shows_thinking: bool,
    ) -> None:
        super().__init__(prepared, reply_id)
        self._head = {"id": reply_id, "type": "message", "role": "assistant", "model": model}
        self._max_len, self._shows_thinking = max_len, shows_thinking
        self._has_started = False
        self._delta_start = b""

    def keep_alive(self) -> bytes:
        return self._on_first_token() + event({"type": "ping"})

    def failure(self, error: ApiError) -> bytes:
        return event(error_body(error))

    def _whole(self, finish: Finish) -> Json:
        content = list(map(self._content, self._blocks))
        return self._head | {"content": content, "usage": _usage(finish.usage)} | self._stop(finish)

    def _on_first_token(self) -> bytes:
        """The start waits for that token, which tells how much of the prompt was cached."""
        if self._has_started:
            return b""
        self._has_started = True
        unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._head | unknown | {"usage": _usage(self._prompt_usage(0))}
        return event({"type": "message_start", "message": message})

    def _on_open(self, block: Block) -> bytes:
        kind, key = _DELTAS[type(block.first)]
        delta = {"type": kind, key: ""}
        frame = event({"type": "content_block_delta", "index": block.index, "delta": delta})
        is_hidden = isinstance(block.first, Reasoning) and not self._shows_thinking
        self._delta_start = b"" if is_hidden else frame.removesuffix(b'""}}\n\n')
        empty = self._content(block) | ({"signature": ""} if key == "thinking" else {})
        return event({"type": "content_block_start", "index": block.index, "content_block": empty})

    def _on_text(self, text: str) -> bytes:
        return self._delta_start and b"%b%b}}\n\n" % (self._delta_start, encode(text))

    def _on_close(self, block: Block) -> bytes:
        stop = event({"type": "content_block_stop", "index": block.index})
        if not isinstance(block.first, Reasoning):
            return stop
        delta = {"type": "signature_delta", "signature": self._content(block)["signature"]}
        return event({"type": "content_block_delta", "index": block.index, "delta": delta}) + stop

    def _on_finish(self, finish: Finish) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(finish), "usage": _usage(finish.usage)}
        return event(last) + event({"type": "message_stop"})

    def _content(self, block: Block) -> Json:
        match block.first:
            case CallStart(name, call_id):
                return {"type": "tool_use", "id": call_id, "name": name, "input": _input(block)}
            case Reasoning() if self._shows_thinking:
                return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
            case Reasoning():
                return {"type": "thinking", "thinking": "", "signature": pack_reasoning(block.text)}
        return {"type": "text", "text": block.text}

    def _stop(self, finish: Finish) -> Json:
        usage, reason, sequence = finish.usage, "end_turn", None
        if finish.reason != "length" and any(isinstance(x.first, CallStart) for x in self._blocks):
            reason = "tool_use"
        elif isinstance(finish.stop_reason, str):
            reason, sequence = "stop_sequence", finish.stop_reason
        elif finish.reason == "length":
            is_full = usage.num_prompt_tokens + usage.num_output_tokens >= self._max_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _input(block: Block) -> Json:
    """An input must be an object. What is none stays visible, and fits no tool's schema."""
    if not block.text or block.is_cut:
        return {}
    return {"INVALID_JSON": block.text} if (parsed := block.arguments()) is None else parsed


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
        "cache_read_input_tokens": usage.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.num_output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.num_reasoning_tokens},
    }
