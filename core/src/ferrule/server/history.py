"""What comes back in a conversation's later requests: the ids of tool calls."""

import hashlib
import re
from typing import Any

from ferrule.text.tool_formats import ToolFormat
from ferrule.utils import random_uuid

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


def new_call_id(format: ToolFormat) -> str:
    return _shortened(random_uuid()) if format.has_short_ids else f"call_{random_uuid()}"


def for_template(message: Any, format: ToolFormat) -> Any:
    """An earlier message, as templates expect it. What is malformed is for the renderer to name."""
    if not isinstance(message, dict):
        return message
    if format.has_short_ids:  # the conversation may have begun with another model
        message = _with_short_id(message, "tool_call_id")
        if isinstance(calls := message.get("tool_calls"), list):
            message = message | {"tool_calls": [_with_short_id(call, "id") for call in calls]}
    return message


def _with_short_id(fields: Any, key: str) -> Any:
    has_id = isinstance(fields, dict) and isinstance(fields.get(key), str)
    return fields | {key: _shortened(fields[key])} if has_id else fields


def _shortened(call_id: str) -> str:
    digest = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
    return call_id if _SHORT_ID.fullmatch(call_id) else digest[:9]
