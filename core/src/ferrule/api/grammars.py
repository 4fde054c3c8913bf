"""From `StructuredOutputsParams` to a grammar that is known to compile."""

from __future__ import annotations

import json
import re
import threading
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ferrule.backend.layout import Ints
from ferrule.engine.grammar import SPECIAL, Grammar
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.markers import quote
from ferrule.text.prompts import require
from ferrule.text.reasoning import Thinking, thinking_after, thinking_rules
from ferrule.text.tokenizer import Tokenizer

from .structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from ferrule.engine.grammar_process import GrammarProcess

MAX_CHECKERS = 2
"""Processes that try grammars out. The second starts only if the first is busy."""

_NAME = "structured_outputs"
_MAX_CHARS = 2**21
_MAX_SECONDS = 60
_MAX_ERROR_CHARS = 500
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| .*", re.DOTALL)  # often Lark that the user never wrote
_UNENFORCEABLE = re.compile("Unimplemented keys|Unknown format|oneOf constraints")
_LENIENCE = 'leave it out, or have it ignored with "x-guidance": {"lenient": true} in the schema'
# With no bound, a model that the grammar has cornered writes spaces until `max_tokens`.
_WHITESPACE = r" |\n[ \t]{0,32}"


class Grammars:
    """It does nothing until a request has a constraint. Several threads may use it at once."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, reasoning_parser: str | None
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._reasons = reasoning_parser is not None
        self._vocabulary: list[bytes] = []
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(MAX_CHECKERS)
        self._idle: list[GrammarProcess] = []
        self._checked = lru_cache(64)(self._try_out)

    def for_request(
        self, params: StructuredOutputsParams | None, prompt_ids: Ints
    ) -> Grammar | None:
        if params is None:
            return None
        thinking = thinking_rules(self.thinking_after(prompt_ids), require(self._tokenizer, _NAME))
        return replace(self.check(params, _NAME), thinking=thinking)

    def check(self, params: StructuredOutputsParams, name: str) -> Grammar:
        """Waits for a trial compilation, unless the grammar had one lately. Errors blame `name`."""
        require(self._tokenizer, name)
        try:
            return self._checked(_describe(params))
        except ValueError as error:
            raise InputError(f"{name} cannot be used: {error}", name) from None

    def thinking_after(self, prompt_ids: Ints) -> Thinking:
        if not (self._reasons and self._tokenizer):
            return Thinking.OVER
        return thinking_after(prompt_ids, self._tokenizer)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def _try_out(self, grammar: Grammar) -> Grammar:
        if (size := len(grammar.text)) > _MAX_CHARS:
            raise InputError(f"it has {size} characters and the limit is {_MAX_CHARS}; shorten it")
        with self._turns:
            process = self._take_process()
            try:
                error = _compile(grammar, process)
            except BaseException:
                process.stop()
                raise
            self._idle.append(process)
        if error:
            error = _QUOTED_SOURCE.sub("", error).strip()[:_MAX_ERROR_CHARS]
            raise InputError(f"{error}; {_LENIENCE}" if _UNENFORCEABLE.search(error) else error)
        return replace(grammar, vocabulary=self._vocabulary)

    def _take_process(self) -> GrammarProcess:
        from ferrule.engine.grammar_process import GrammarProcess

        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).is_usable:
                    return process
            assert self._tokenizer
            spell, special_ids = self._tokenizer.token_bytes, self._tokenizer.special_ids
            self._vocabulary = self._vocabulary or [
                SPECIAL * (i in special_ids) + spell(i) for i in range(self._vocab_size)
            ]
        return GrammarProcess(self._vocabulary)


def json_schema(params: StructuredOutputsParams) -> dict[str, Any] | None:
    """The schema with its rule for whitespace, if the output is to be JSON."""
    schema: Any = {"type": "object"} if params.json_object else params.json
    if isinstance(schema, str):
        try:
            schema = checks.mapping("it", json.loads(schema))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the schema is not a JSON object ({error})") from None
    if schema is None:
        return None
    layout: dict[str, Any] = {"whitespace_pattern": params.whitespace_pattern or _WHITESPACE}
    if params.disable_any_whitespace:
        layout = {"whitespace_flexible": False}
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict) or "whitespace_flexible" in own:
        return schema
    return schema | {"x-guidance": layout | own}


def _describe(params: StructuredOutputsParams) -> Grammar:
    if params.regex:
        return Grammar("regex", params.regex)
    if params.grammar:
        return Grammar("grammar", params.grammar)
    if params.choice:
        return Grammar("grammar", f"start: CHOICE\nCHOICE: {' | '.join(map(quote, params.choice))}")
    schema = json_schema(params)
    try:
        return Grammar("json", json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema must hold only JSON data ({error})") from None


def _compile(grammar: Grammar, process: GrammarProcess) -> str:
    """llguidance's complaint, if it has one. After an exception the process is of no more use."""
    process.compile(0, grammar)
    try:
        news = process.receive(_MAX_SECONDS)
    except EOFError:
        reason = "llguidance crashed on it, as it does on very long chains of references or rules"
        raise InputError(f"{reason}; flatten it") from None
    if not news:
        raise InputError(f"it takes over {_MAX_SECONDS} s to compile; simplify it")
    process.release(0)
    return news.compiled[0]
