"""Sending requests to another process, with all that they share only once.

That is an adapter's weights, the vocabulary, and the lists and grammar of prompts that
come together. The receiver keeps an adapter for as long as the sender does.
"""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ferrule.scheduling.request import Request
from ferrule.weights.adapter import Adapter

from .engine_messages import Add, AddPiece, Command, DropAdapter

_WITHOUT_LISTS: dict[str, Any] = {
    "stop_token_ids": frozenset(),
    "logit_bias": {},
    "allowed_token_ids": None,
    "bad_words": (),
    "grammar": None,
}


class RequestSender:
    def __init__(self) -> None:
        self._sent: dict[bytes, weakref.ref[Adapter]] = {}
        self._has_sent_vocabulary = False

    def commands(
        self, requests: list[Request], vocabulary: list[bytes] | None = None
    ) -> Iterator[Command]:
        """An `Add`, after all that it needs. `vocabulary` is for requests that lack their own."""
        for digest in [digest for digest, adapter in self._sent.items() if adapter() is None]:
            del self._sent[digest]
            yield DropAdapter(digest)
        for request in requests:
            if (adapter := request.adapter) and adapter.digest not in self._sent:
                yield from (AddPiece(adapter.digest, *each) for each in enumerate(adapter.pieces))
                self._sent[adapter.digest] = weakref.ref(adapter)
        add, places = Add([], {}), dict[tuple[int, ...], int]()
        for place, request in enumerate(requests):
            first = places.setdefault(tuple(map(id, _shared(request).values())), place)
            changes: dict[str, Any] = {}
            if first != place:
                add.like[place] = first
                changes |= _WITHOUT_LISTS
            if request.grammar or request.thinking_budget:
                lacking = None if self._has_sent_vocabulary else request.vocabulary or vocabulary
                changes["vocabulary"] = lacking
                self._has_sent_vocabulary = True
            if request.adapter:
                changes["adapter"] = Adapter(request.adapter.digest)
            add.requests.append(replace(request, **changes) if changes else request)
        yield add


class RequestReceiver:
    def __init__(self) -> None:
        self._adapters: dict[bytes, Adapter] = {}

    def obey(self, command: AddPiece | DropAdapter) -> None:
        if isinstance(command, DropAdapter):
            del self._adapters[command.digest]
        else:
            adapter = self._adapters.setdefault(command.digest, Adapter(command.digest))
            adapter.pieces[command.index :] = [command.piece]  # an interrupted sender starts again

    def requests(self, add: Add) -> Iterator[Request]:
        """As the sender had them."""
        for place, request in enumerate(add.requests):
            changes = _shared(add.requests[add.like[place]]) if place in add.like else {}
            if request.adapter:
                changes["adapter"] = self._adapters[request.adapter.digest]
            yield replace(request, **changes) if changes else request


def _shared(request: Request) -> dict[str, Any]:
    return request.lists | {"grammar": request.grammar}
