"""What comes back in a conversation's later requests: the ids of tool calls."""

from itertools import count
from typing import Any

from ferrule.frontend.replies import short_call_id
from ferrule.text.replies.formats import ReplyFormat


def for_template(messages: list[Any], format: ReplyFormat) -> list[Any]:
    """Give the calls ids that the model knows: the conversation may have begun with another.

    What is malformed is left for the renderer to name.
    """
    if format.call_ids == "any":
        return messages
    indexed: dict[str, str] = {}
    numbers = count()

    def with_new_id(fields: Any, key: str) -> Any:
        if not isinstance(fields, dict) or not isinstance(old := fields.get(key), str):
            return fields
        if format.call_ids == "short":
            return fields | {key: short_call_id(old)}
        if isinstance(function := fields.get("function"), dict):  # each result repeats the name
            indexed[old] = f"functions.{function.get('name')!s:.128}:{next(numbers)}"
        return fields | {key: indexed.get(old, old)}

    def renamed(message: Any) -> Any:
        if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list):
            message = message | {"tool_calls": [with_new_id(call, "id") for call in calls]}
        return with_new_id(message, "tool_call_id")

    return list(map(renamed, messages))
