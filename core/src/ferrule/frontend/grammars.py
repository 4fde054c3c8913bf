"""From `StructuredOutputsParams` to a grammar that is known to compile."""

import json
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

from ferrule.api.structured_outputs import StructuredOutputsParams
from ferrule.backend.layout import Ints
from ferrule.scheduling.grammar.grammar import SPECIAL, Grammar
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.markers import quote
from ferrule.text.prompts import require
from ferrule.text.reasoning import Thinking, thinking_after, thinking_rules
from ferrule.text.tokenizer import Tokenizer

from .grammar_checker import GrammarChecker

_NAME = "structured_outputs"
_MAX_CHARS = 2**21
_MAX_BYTES = 2**28
# With no bound, a model that the grammar has cornered writes spaces until `max_tokens`.
_WHITESPACE = r" |\n[ \t]{0,32}"


class Grammars:
    """It does nothing until a request has a constraint. Several threads may use it at once."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, reasoning_parser: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._reasons = reasoning_parser is not None
        self._checker = GrammarChecker(cache(partial(_vocabulary, tokenizer, vocab_size)))
        self._try_out = lru_cache(64)(self._checker.try_out)

    def check(
        self, params: StructuredOutputsParams, name: str = _NAME, max_bytes: int = _MAX_BYTES
    ) -> Grammar:
        """Waits for a trial compilation, unless the grammar had one lately. Errors blame `name`."""
        require(self._tokenizer, name)
        try:
            grammar = _describe(params)
            if (size := len(grammar.text)) > _MAX_CHARS:
                message = f"it has {size} characters and the limit is {_MAX_CHARS}; shorten it"
                raise InputError(message)
            return self._try_out(grammar, max_bytes)
        except ValueError as error:
            kind = type(error) if isinstance(error, InputError) else InputError
            raise kind(f"{name} cannot be used: {error}", name) from None

    def after(self, thinking: Thinking, grammar: Grammar) -> Grammar:
        """A copy that first lets the model finish thinking."""
        return replace(grammar, thinking=thinking_rules(thinking, require(self._tokenizer, _NAME)))

    def thinking_after(self, prompt_ids: Ints) -> Thinking:
        if not (self._reasons and self._tokenizer):
            return Thinking.OVER
        return thinking_after(prompt_ids, self._tokenizer)

    def close(self) -> None:
        self._checker.close()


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


def _vocabulary(tokenizer: Tokenizer | None, size: int) -> list[bytes]:
    assert tokenizer
    return [SPECIAL * (i in tokenizer.special_ids) + tokenizer.token_bytes(i) for i in range(size)]
