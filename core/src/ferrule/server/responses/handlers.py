"""`/v1/responses`, and the routes beside it."""

import time
from functools import partial
from typing import Any

from ferrule.text import checks

from .. import costs
from ..bodies import decode_json
from ..errors import ApiError
from ..prepared import prepare_chat
from ..protocol import ChatBody
from ..replies import Context, Handler, Json, encode
from ..store import ResponseStore, StoredResponse, key_of, new_response_id
from ..translation import field, objects
from .reply import Lifecycle, ResponseReply, find_item
from .request import ResponsesBody, read_chat
from .tools import Toolbox

_PARAMETERS = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text",
    "reasoning_effort": "reasoning",
}


class InputTokens(Handler[ResponsesBody]):
    """Count the tokens of the prompt that `/v1/responses` would make of the same body."""

    BODY, GENERATES = ResponsesBody, False
    request: ChatBody

    def __init__(self, context: Context, body: ResponsesBody) -> None:
        super().__init__(context, body)
        self._earlier: list[Json] = []
        if body.previous_response_id is not None:
            stored = find_response(context.store, body.previous_response_id, "previous_response_id")
            self._earlier = self._parse(stored.history) + self._parse(stored.output)
        given = (
            [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        )
        self._items = [self._resolved(*each) for each in objects("input", given or [])]
        self._tools = Toolbox(body.tools or [])
        self.request = read_chat(body, self._earlier, self._items, self._tools)

    def prepare(self) -> "ResponseReply | Json":
        token_ids = self.context.intake.tokenize(self.context.account, self.request)
        return {"object": "response.input_tokens", "input_tokens": len(token_ids)}

    def refusal(self, error: ApiError) -> ApiError:
        error.parameter = _PARAMETERS.get(error.parameter or "", error.parameter)
        return error

    def _resolved(self, where: str, item: Json) -> Json:
        if item.get("type") != "item_reference" and item.keys() != {"id"}:
            return item
        key, index = find_item(field(where, item, "id"))
        stored = self.context.store.get(key)
        for place, found in enumerate(self._parse(stored.output) if stored else ()):
            if str(place) == index:
                return found
        raise ApiError(404, f"{where} refers to an item that is not stored; send it whole", "input")

    def _parse(self, data: bytes) -> Any:
        context = self.context
        costs.charge_stored_json(context.account, data, context.size, context.intake.args)
        return decode_json(data)


class Responses(InputTokens):
    """OpenAI's Responses: answer a conversation, which may go on from a stored response."""

    GENERATES = True

    def prepare(self) -> ResponseReply:
        context, body, account = self.context, self.body, self.context.account
        request_id = f"resp-{context.request_id}"  # it is logged, unlike the response's own
        prepared = prepare_chat(
            context.intake, account, request_id, self.request, reserves_room=False
        )
        params, keep = prepared.submissions[0].params, None
        head = self._head() | {"temperature": params.temperature, "top_p": params.top_p}
        history = encode(self._earlier + self._items) if head["store"] else b""
        costs.charge_kept(account, head, self._tools.targets, num_bytes=len(history))
        if history:
            keep = partial(_keep, context.store, history)
        packs = "reasoning.encrypted_content" in (body.include or ())
        return ResponseReply(prepared, head, self._tools.targets, keep, packs_reasoning=packs)

    def refusal(self, error: ApiError) -> ApiError:
        """Codex compacts its conversation only if an overflow comes as a failed response."""
        error = super().refusal(error)
        if error.overflow and self.body.stream:
            life = Lifecycle(self._head() | {"store": False})
            error.frames = life.opening() + life.failure(error)
        return error

    def _head(self) -> Json:
        """The fields of a response that repeat its request."""
        body, context = self.body, self.context
        return {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": body.store is not False and context.intake.args.max_stored_bytes > 0,
            "max_output_tokens": body.max_output_tokens,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": body.reasoning,
            "text": {"format": {"type": "text"}} | (body.text or {}),
            "metadata": body.metadata or {},
            "truncation": "disabled",
        }


def find_response(store: ResponseStore, response_id: str, parameter: str | None) -> StoredResponse:
    if stored := store.get(key_of(response_id)):
        return stored
    raise ApiError(
        404,
        f"the response {checks.show(response_id)} is not stored: it had store=false, was deleted, "
        "was made before a restart, or made room for others; send the whole conversation, or "
        "raise --max-stored-bytes",
        parameter,
    )


def _keep(store: ResponseStore, history: bytes, response: Json) -> None:
    stored = StoredResponse(history, encode(response["output"]), encode(response))
    store.add(key_of(response["id"]), stored)
