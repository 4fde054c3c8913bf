"""A reply as a response with its items, or as the events that build one."""

import itertools
import time
from collections.abc import Callable, Mapping

from ferrule.frontend.events import Finish, Usage
from ferrule.text.replies.pieces import CallStart, Reasoning, Text

from ..blocks import Block, BlocksReply, event
from ..errors import ApiError
from ..prepared import PreparedRequest
from ..replies import Json, encode
from ..store import key_of
from ..translation import pack_reasoning
from .tools import INPUT, Target

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# The events that carry an item's text, and its key in the last of them.
_TEXT_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", INPUT),
}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_body(error: ApiError) -> Json:
    is_ours = error.status >= 500
    code = "context_length_exceeded" if error.overflow else _CODES.get(error.status)
    kind = "server_error" if is_ours else "invalid_request_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.parameter, "code": code}
    }


def find_item(item_id: str) -> tuple[str, str]:
    """Give the key of the stored response that an item's id points into, and the item's place."""
    key, _, index = item_id.partition("_")[2].partition("_")
    return key, index


class Lifecycle:
    """Numbers a stream's events, and writes those that carry the whole response."""

    def __init__(self, head: Json) -> None:
        self.head = head
        self.numbers = itertools.count()

    def event(self, kind: str, **fields: object) -> bytes:
        return event({"type": kind, "sequence_number": next(self.numbers), **fields})

    def response(self, status: str, **fields: object) -> Json:
        empty: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return self.head | {"status": status} | empty | fields

    def opening(self) -> bytes:
        created = self.event("response.created", response=self.response("in_progress"))
        return created + self.in_progress()

    def in_progress(self) -> bytes:
        return self.event("response.in_progress", response=self.response("in_progress"))

    def failure(self, error: ApiError) -> bytes:
        """The SDKs raise at the first of these two events, and Codex acts on the second."""
        fields = error_body(error)["error"]
        usual = "server_error" if error.status >= 500 else "invalid_prompt"
        about = {"code": fields["code"] or usual, "message": fields["message"]}
        first = self.event("error", **about, param=fields["param"], error=fields)
        return first + self.event("response.failed", response=self.response("failed", error=about))


class ResponseReply(BlocksReply):
    def __init__(
        self,
        prepared: PreparedRequest,
        head: Json,
        targets: Mapping[str, Target],
        keep: Callable[[Json], None] | None,
        *,
        packs_reasoning: bool,
    ) -> None:
        """`keep` gets the finished response, before any client can ask for it."""
        super().__init__(prepared, head["id"])
        self._life, self._key = Lifecycle(head), key_of(self.id)
        self._targets, self._keep, self._packs_reasoning = targets, keep, packs_reasoning
        self._delta_start = b""

    def opening(self) -> bytes:
        return self._life.opening()

    def keep_alive(self) -> bytes:
        """Codex's timer counts events, and no comments."""
        return self._life.in_progress()

    def failure(self, error: ApiError) -> bytes:
        return self._life.failure(error)

    def _whole(self, finish: Finish) -> Json:
        fields: Json = {
            "output": list(map(self._item, self._blocks)),
            "usage": _usage(finish.usage),
        }
        if finish.reason == "length":
            details = {"reason": "max_output_tokens"}
            response = self._life.response("incomplete", **fields, incomplete_details=details)
        else:
            response = self._life.response("completed", **fields, completed_at=int(time.time()))
        if self._keep:
            self._keep(response)
        return response

    def _on_open(self, block: Block) -> bytes:
        item, life = self._item(block) | {"status": "in_progress"}, self._life
        item.pop("encrypted_content", None)
        empty = item | {"content": []} if "content" in item else item
        frames = life.event("response.output_item.added", output_index=block.index, item=empty)
        if "content" in item:
            part = item["content"][0]
            frames += life.event("response.content_part.added", **_place(block, item), part=part)
        self._delta_start = b""
        if item["type"] in ("message", "reasoning", "function_call"):
            frame = event({"type": _text_event(item, "delta"), **_text_place(block, item)})
            self._delta_start = frame.removesuffix(b"}\n\n")
        return frames

    def _on_text(self, text: str) -> bytes:
        if not self._delta_start:  # the item's text is known only once its arguments are whole
            return b""
        fields = self._delta_start, next(self._life.numbers), encode(text)
        return b'%b,"sequence_number":%d,"delta":%b}\n\n' % fields

    def _on_close(self, block: Block) -> bytes:
        item, life, frames = self._item(block), self._life, b""
        if item["type"] in _TEXT_EVENTS:
            key, place = _TEXT_EVENTS[item["type"]][1], _text_place(block, item)
            text = item.get(key, block.text)
            if not self._delta_start:
                frames += life.event(_text_event(item, "delta"), **place, delta=text)
            frames += life.event(_text_event(item, "done"), **place, **{key: text})
        if "content" in item:
            part = item["content"][0]
            frames += life.event("response.content_part.done", **_place(block, item), part=part)
        return frames + life.event("response.output_item.done", output_index=block.index, item=item)

    def _on_finish(self, finish: Finish) -> bytes:
        response = self._whole(finish)
        return self._life.event(f"response.{response['status']}", response=response)

    def _item(self, block: Block) -> Json:
        item: Json
        match block.first:
            case Text():
                part = {
                    "type": "output_text",
                    "text": block.text,
                    "annotations": [],
                    "logprobs": [],
                }
                item = {"type": "message", "role": "assistant", "content": [part]}
            case Reasoning():
                part = {"type": "reasoning_text", "text": block.text}
                item = {"type": "reasoning", "summary": [], "content": [part]}
                if self._packs_reasoning:
                    item["encrypted_content"] = pack_reasoning(block.text)
            case CallStart(name, call_id):
                target = self._targets.get(name) or Target("function_call", name)
                item = {"type": target.kind, "call_id": call_id} | _call_fields(target, block)
        item_id = f"{_ID_PREFIXES[item['type']]}_{self._key}_{block.index}"
        return {"id": item_id} | item | {"status": "incomplete" if block.is_cut else "completed"}


def _call_fields(target: Target, block: Block) -> Json:
    if target.kind == "tool_search_call":
        return {"execution": "client", "arguments": block.arguments() or {}}
    named = {"name": target.name} | ({"namespace": target.namespace} if target.namespace else {})
    if target.kind == "function_call":
        return named | {"arguments": block.text}
    text = (block.arguments() or {}).get(INPUT)
    return named | {INPUT: text if isinstance(text, str) else block.text}


def _place(block: Block, item: Json) -> Json:
    place = {"item_id": item["id"], "output_index": block.index}
    return place | ({"content_index": 0} if "content" in item else {})


def _text_place(block: Block, item: Json) -> Json:
    return _place(block, item) | ({"logprobs": []} if item["type"] == "message" else {})


def _text_event(item: Json, stage: str) -> str:
    return f"response.{_TEXT_EVENTS[item['type']][0]}.{stage}"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
        "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
    }
