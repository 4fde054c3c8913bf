"""Responses that are kept for `previous_response_id`, in memory and within a limit in bytes."""

import secrets
import threading
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache

_ENTRY_BYTES = 1024


class StoredResponse(NamedTuple):
    """JSON. Each has its whole conversation, so it outlives the responses before it."""

    history: bytes
    """The input items, those of all earlier turns included."""
    output: bytes
    response: bytes

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + sum(map(len, self))


def new_response_id() -> str:
    """Nothing lists the responses, so whoever has an id may read that one and no other."""
    return f"resp_{secrets.token_hex(24)}"


def key_of(response_id: str) -> str:
    """The ids of a response's items hold this key, which does not give its id away."""
    return sha256(response_id.encode()).hexdigest()[:40]


class ResponseStore:
    """What was used longest ago goes first. Several threads may use it at once."""

    def __init__(self, max_bytes: int) -> None:
        self._responses = LRUCache[str, StoredResponse](max_bytes, lambda each: each.nbytes)
        self._lock = threading.Lock()

    def add(self, key: str, response: StoredResponse) -> None:
        """One that is larger than the whole store is not kept."""
        if response.nbytes <= self._responses.maxsize:
            with self._lock:
                self._responses[key] = response

    def get(self, key: str) -> StoredResponse | None:
        with self._lock:
            return self._responses.get(key)

    def pop(self, key: str) -> StoredResponse | None:
        with self._lock:
            return self._responses.pop(key, None)
