"""Matching a format's patterns against a text that is still arriving."""

import re
from functools import lru_cache
from itertools import zip_longest

from .cursor import Cursor, Reading, Write
from .formats import SLOT, words

Slots = dict[str, str]

_NOT_IN_SLOT = '<>"\n'
_NOT_IN_NAME = " \t\r'()[]{}=,`"
_NOT_IN_BARE_KEY = "'()[]{},"
_MAX_SLOT_CHARS = 256


def match(cursor: Cursor, pattern: str, write: Write) -> Reading[Slots | None]:
    """Step over a pattern and return what fills its slots, or stay and return None."""
    read: list[str] = []
    slots: Slots = {}
    for word, characters in _steps(pattern):
        yield from cursor.spaces(read.append)
        if characters is None:
            is_there = yield from cursor.take(word, read.append)
        else:
            start = len(read)
            yield from cursor.run(characters, read.append)
            slots[word] = value = "".join(read[start:]).strip()
            is_there = len(value) <= _MAX_SLOT_CHARS and bool(value or word == "{any}")
        if not is_there:
            cursor.unread("".join(read))
            return None
    write("".join(read))
    return slots


def take(cursor: Cursor, pattern: str, write: Write) -> Reading[bool]:
    return (yield from match(cursor, pattern, write)) is not None


def is_next(cursor: Cursor, *patterns: str) -> Reading[bool]:
    """Say whether one of the patterns comes next, and stay."""
    for pattern in patterns:
        read: list[str] = []
        if (yield from take(cursor, pattern, read.append)):
            cursor.unread("".join(read))
            return True
    return False


def take_some(cursor: Cursor, literal: str, write: Write) -> Reading[None]:
    """Step over as many of a closing's words as are there. The text may end within one."""
    for word in words(literal):
        read: list[str] = []
        yield from cursor.spaces(read.append)
        if not (yield from cursor.take_start(word, read.append)):
            cursor.unread("".join(read))
            return
        write("".join(read))


def can_fill(pattern: str, slot: str, value: str) -> bool:
    """Say whether a value would be read back from a slot."""
    runs = (characters for word, characters in _steps(pattern) if characters and word == slot)
    is_plain = 0 < len(value) <= _MAX_SLOT_CHARS and value == value.strip()
    return all(is_plain and characters.fullmatch(value) for characters in runs)


@lru_cache(1024)
def _steps(pattern: str) -> list[tuple[str, re.Pattern[str] | None]]:
    """List a pattern's words, and its slots with the run of characters that each takes."""
    first, *others = SLOT.split(pattern)
    steps: list[tuple[str, re.Pattern[str] | None]] = [(word, None) for word in words(first)]
    for slot, literal in zip_longest(others[::2], others[1::2]):
        excluded = _NOT_IN_SLOT + literal[:1]
        if slot == "{name}":
            excluded += _NOT_IN_NAME
        elif not steps:
            excluded += _NOT_IN_BARE_KEY
        steps.append((slot, re.compile(f"[^{re.escape(excluded)}]*")))
        steps += ((word, None) for word in words(literal))
    return steps
