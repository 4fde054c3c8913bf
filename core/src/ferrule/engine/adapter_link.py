"""Sending requests to another process, with each adapter's weights only once.

The receiver keeps an adapter for as long as the sender does.
"""

import weakref
from collections.abc import Iterator
from dataclasses import replace

from ferrule.weights.adapter import Adapter

from .messages import Add, AddPiece, Command, DropAdapter
from .request import Request


class AdapterSender:
    def __init__(self) -> None:
        self._sent: dict[bytes, weakref.ref[Adapter]] = {}

    def commands(self, requests: list[Request]) -> Iterator[Command]:
        """An `Add`, after all that it needs."""
        for digest in [digest for digest, adapter in self._sent.items() if adapter() is None]:
            del self._sent[digest]
            yield DropAdapter(digest)
        for request in requests:
            if (adapter := request.adapter) and adapter.digest not in self._sent:
                yield from (AddPiece(adapter.digest, *each) for each in enumerate(adapter.pieces))
                self._sent[adapter.digest] = weakref.ref(adapter)
        yield Add(
            [replace(r, adapter=Adapter(r.adapter.digest)) if r.adapter else r for r in requests]
        )


class AdapterReceiver:
    def __init__(self) -> None:
        self._adapters: dict[bytes, Adapter] = {}

    def obey(self, command: AddPiece | DropAdapter) -> None:
        if isinstance(command, DropAdapter):
            del self._adapters[command.digest]
        else:
            adapter = self._adapters.setdefault(command.digest, Adapter(command.digest))
            adapter.pieces[command.index :] = [command.piece]  # an interrupted sender starts again

    def complete(self, request: Request) -> Request:
        if not request.adapter:
            return request
        return replace(request, adapter=self._adapters[request.adapter.digest])
