"""Trying grammars out, in processes that a grammar may crash or fill without harm to anyone."""

import re
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ferrule._locks import ForkSafe
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.text.checks import InputError

if TYPE_CHECKING:
    from ferrule.scheduling.grammar.process import GrammarProcess

_MAX_PROCESSES = 2  # the second starts only if the first is busy
_MAX_SECONDS = 60
_POLL_SECONDS = 0.01
# A process keeps what a compilation took, which would hide from the next one's count.
_MAX_KEPT_BYTES = 2**25
# Past either, it is cheaper for prompts to share a compilation than to have one each.
_COSTLY_SECONDS, _COSTLY_CHARS = 0.05, 2**15
_MAX_ERROR_CHARS = 500
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| .*", re.DOTALL)  # often Lark that the user never wrote


class GrammarTooLargeError(InputError):
    """Its compilation passed the caller's limit on memory."""


class GrammarChecker:
    """Several threads may use it at once."""

    def __init__(self, vocabulary: Callable[[], list[bytes]]) -> None:
        self._vocabulary = vocabulary
        self._lock = ForkSafe()
        self._turns = ForkSafe(lambda: threading.Semaphore(_MAX_PROCESSES))
        self._idle: list[tuple[GrammarProcess, int]] = []  # each with its memory when it was new

    def try_out(self, grammar: Grammar, max_bytes: int) -> Grammar:
        """The grammar as an engine needs it, with what it cost. Raises `InputError`."""
        with self._turns:
            process, base = self._take_process()
            try:
                error, seconds, nbytes = _compile(grammar, process, max_bytes)
            except BaseException:
                process.stop()
                raise
            if process.nbytes > base + _MAX_KEPT_BYTES:
                process.stop()
            else:
                self._idle.append((process, base))
        if error:
            raise InputError(_QUOTED_SOURCE.sub("", error).strip()[:_MAX_ERROR_CHARS])
        is_costly = seconds > _COSTLY_SECONDS or len(grammar.text) > _COSTLY_CHARS
        return replace(grammar, nbytes=nbytes, is_shared=is_costly)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop()[0].stop()

    def _take_process(self) -> tuple["GrammarProcess", int]:
        from ferrule.scheduling.grammar.process import GrammarProcess

        with self._lock:
            while self._idle:
                if (entry := self._idle.pop())[0].is_usable:
                    return entry
            vocabulary = self._vocabulary()
        process = GrammarProcess(vocabulary)
        _compile(Grammar("regex", "a"), process, None)  # waits for it to index the vocabulary
        return process, process.nbytes


def _compile(
    grammar: Grammar, process: "GrammarProcess", max_bytes: int | None
) -> tuple[str, float, int]:
    """llguidance's complaint if it has one, the processor time, and the most memory.

    After an exception the process is of no more use.
    """
    before, nbytes, deadline = process.nbytes, 0, time.monotonic() + _MAX_SECONDS
    process.compile(0, grammar)
    while time.monotonic() < deadline:
        try:
            news = process.receive(_POLL_SECONDS)
        except EOFError:
            raise InputError(
                "llguidance crashed on it, as it does on very long chains of references or rules; "
                "flatten it"
            ) from None
        nbytes = max(nbytes, process.nbytes - before)
        if max_bytes is not None and nbytes > max_bytes:
            raise GrammarTooLargeError(f"it takes over {max_bytes} bytes to compile; simplify it")
        if news:
            process.release(0)
            return news.compiled[0].error, news.compiled[0].seconds, nbytes
    raise InputError(f"it takes over {_MAX_SECONDS} s to compile; simplify it")
