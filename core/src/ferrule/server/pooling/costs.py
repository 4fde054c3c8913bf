"""What a pooling model's request costs, in the units of `server.costs`."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ferrule.frontend.pooling.parts import Part

from ..budget import Account, Item

_TOKENIZED_BYTE = 128  # of the largest part. The others take turns, so only their work adds up:
_HELD_BYTE, _TEXT = 8, 512
_NUMBER = {"float": 64, "base64": 24}


def charge_parts(account: Account, parts: Sequence[Part]) -> None:
    """A query, a prompt or a template's variable counts once for each text that it joins."""
    sizes: list[int] = []
    for part in parts:
        options = part.how.template_options
        shared = _size(part.prompt) + (len(msgspec.json.encode(options)) if options else 0)
        sizes.append(sum(map(_size, part.items)) + len(part.items) * shared)
        item = Item("its texts", part.name)
        account.hold(item, len(part.items) * _TEXT + sizes[-1] * _HELD_BYTE)
    if parts:
        account.spend(Item("its texts", parts[-1].name), max(sizes) * _TOKENIZED_BYTE)


def charge_numbers(account: Account, count: int, encoding: str = "float") -> None:
    account.hold(
        Item(f"the numbers of its reply, as {encoding}", "input"), count * _NUMBER[encoding]
    )


def _size(item: Any) -> int:
    """The bytes of a text or of a pair, or the number of token ids."""
    if isinstance(item, tuple):
        return sum(map(_size, item))
    return len(item.encode()) if isinstance(item, str) and not item.isascii() else len(item)
