"""From `StructuredOutputsParams` to a grammar that is known to compile."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from ferrule._locks import ForkSafe
from ferrule.api.structured_outputs import StructuredOutputsParams
from ferrule.scheduling.grammar.grammar import SPECIAL, Grammar
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.markers import quote
from ferrule.text.prompts import require
from ferrule.text.schemas.masks import for_mask
from ferrule.text.schemas.structure import Schema
from ferrule.text.tokenizer import Tokenizer

from .grammar_checker import GrammarChecker, GrammarTooLargeError

if TYPE_CHECKING:
    from ferrule.text.schemas.check import SchemaChecks
    from ferrule.text.schemas.check_process import CheckProcess

_NAME = "structured_outputs"
_MAX_CHARS = 2**21
_MAX_BYTES = 2**28


class Grammars:
    """It does nothing until a request has a constraint. Several threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.vocabulary = cache(partial(_vocabulary, tokenizer, vocab_size))
        self._checker = GrammarChecker(self.vocabulary)
        self._try_out = lru_cache(64)(self._checker.try_out)
        self._check_process: CheckProcess | None = None
        self._lock = ForkSafe()

    def check(
        self, params: StructuredOutputsParams, name: str = _NAME, max_bytes: int = _MAX_BYTES
    ) -> Grammar:
        """Waits for a trial compilation, unless the grammar had one lately. Errors blame `name`."""
        require(self._tokenizer, name)
        try:
            grammar = self._compile(params, max_bytes)
        except ValueError as error:
            kind = type(error) if isinstance(error, InputError) else InputError
            raise kind(f"{name} cannot be used: {error}", name) from None
        if grammar.needs_check:
            self.output_checks(params, name)
        return grammar

    def output_checks(self, params: StructuredOutputsParams, name: str = _NAME) -> "SchemaChecks":
        """Give the check of a finished output, under the name ""."""
        return self.schema_checks({"": json_schema(params) or {}}, name)

    def schema_checks(self, schemas: Mapping[str, Schema], name: str) -> "SchemaChecks":
        """Give checks that run in another process, which is ready by the time the text is."""
        from ferrule.text.schemas.check import SchemaChecks
        from ferrule.text.schemas.check_process import CheckProcess

        with self._lock:
            process = self._check_process = self._check_process or CheckProcess()
        process.start()
        return SchemaChecks(schemas, name, process.run)

    def close(self) -> None:
        self._checker.close()
        if self._check_process:
            self._check_process.close()

    def _compile(self, params: StructuredOutputsParams, max_bytes: int) -> Grammar:
        grammar = _describe(params, keeps_patterns=True)
        if (size := len(grammar.text)) > _MAX_CHARS:
            raise InputError(f"it has {size} characters and the limit is {_MAX_CHARS}; shorten it")
        try:
            return self._try_out(grammar, max_bytes)
        except InputError as error:
            loose = _describe(params, keeps_patterns=False)
            if loose != grammar and not isinstance(error, GrammarTooLargeError):
                with suppress(InputError):
                    return self._try_out(loose, max_bytes)
            raise


def json_schema(params: StructuredOutputsParams) -> Schema | None:
    """The schema with the request's rule for whitespace, if the output is to be JSON."""
    schema: Any = {"type": "object"} if params.json_object else params.json
    if isinstance(schema, str):
        try:
            schema = checks.mapping("it", json.loads(schema))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the schema is not a JSON object ({error})") from None
    if schema is None:
        return None
    layout: dict[str, Any] = {}
    if params.disable_any_whitespace:
        layout = {"whitespace_flexible": False}
    elif params.whitespace_pattern:
        layout = {"whitespace_pattern": params.whitespace_pattern}
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict) or "whitespace_flexible" in own:
        return schema
    return schema | {"x-guidance": layout | own}


def _describe(params: StructuredOutputsParams, *, keeps_patterns: bool) -> Grammar:
    if params.regex:
        return Grammar("regex", params.regex)
    if params.grammar:
        return Grammar("grammar", params.grammar)
    if params.choice:
        return Grammar("grammar", f"start: CHOICE\nCHOICE: {' | '.join(map(quote, params.choice))}")
    original = json_schema(params) or {}
    try:
        schema, needs_check = for_mask(original, keeps_patterns=keeps_patterns)
        return Grammar("json", json.dumps(schema, allow_nan=False), needs_check=needs_check)
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema must hold only JSON data ({error})") from None


def _vocabulary(tokenizer: Tokenizer | None, size: int) -> list[bytes]:
    assert tokenizer
    return [SPECIAL * (i in tokenizer.special_ids) + tokenizer.token_bytes(i) for i in range(size)]
