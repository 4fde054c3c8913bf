"""The checked messages of earlier turns, so that a long conversation is not checked afresh."""

import sys
import threading
from collections.abc import Callable, Sequence
from hashlib import sha256

from cachetools import FIFOCache

from ferrule._locks import ForkSafe
from ferrule.text.messages import Message

_MAX_BYTES = 2**27
_MIN_MESSAGES = 16  # a short chat gains less than a miss costs it
_ENTRY_BYTES = 256


class MessageCache:
    """Several threads may use it at once. Nobody may change the messages that it gives."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        # A miss costs only microseconds, so a hit does not pay for being noted as recent.
        self._known = FIFOCache[tuple[bytes, bytes], tuple[Message, int]](max_bytes, lambda x: x[1])
        self._lock = ForkSafe(threading.Lock)

    def recall(
        self,
        given: Sequence[object],
        read: Callable[[int], tuple[Message, bool]],
        *,
        template: str,
        salt: str | None,
    ) -> list[Message]:
        """Give what `read` makes of each index of `given`, which is JSON data.

        `read` also says whether its result may be kept. Only chats with the same `salt` share
        messages, or timing would tell what another has said.
        """
        import msgspec  # an engine in one process needs none

        if len(given) < _MIN_MESSAGES:
            return [read(index)[0] for index in range(len(given))]
        scope = sha256(ascii(salt).encode() + template.encode(errors="surrogatepass")).digest()
        keys = [(scope, text) for text in map(msgspec.json.encode, given)]
        with self._lock:
            found = list(map(self._known.get, keys))
        return [
            known[0] if known else self._keep(keys[index], *read(index))
            for index, known in enumerate(found)
        ]

    def _keep(self, key: tuple[bytes, bytes], message: Message, may_keep: bool) -> Message:
        nbytes = _ENTRY_BYTES + len(key[1]) + _size(message)
        if may_keep and nbytes <= self._known.maxsize:
            with self._lock:
                self._known[key] = message, nbytes
        return message


def _size(value: object) -> int:
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return sys.getsizeof(value) + (sum(map(_size, inner)) if isinstance(inner, list) else 0)
