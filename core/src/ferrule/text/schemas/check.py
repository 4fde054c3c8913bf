"""Checking a finished text against its schema, in bounded time and with no network."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema
import referencing
import regex
from jsonschema import ValidationError

from ..checks import InputError, show
from .masks import CHECKED_FORMATS, ENFORCED_FORMATS
from .patterns import unrolled_size
from .structure import Schema, map_subschemas

_SECONDS = 0.1
"""Of processor time, for all of a request's texts. Each text adds to it by its length."""
_SECONDS_PER_TEXT, _SECONDS_PER_CHAR, _MAX_SECONDS = 1e-3, 2e-5, 2.0
_MAX_PATTERNS_SIZE = 100_000
_MAX_MESSAGE_CHARS = 300
_FORMATS = jsonschema.FormatChecker()
_FORMATS.checkers = {
    name: jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers[name]
    for name in (*ENFORCED_FORMATS, *CHECKED_FORMATS)
}

_Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Schema], _Errors | None]


class SchemaChecks:
    """The checks of one request, which share its allowance of time."""

    def __init__(self, schemas: Mapping[str, Schema], parameter: str) -> None:
        """Raises `InputError`, blaming `parameter`, for a schema that could not be checked."""
        self._schemas: dict[str, tuple[type, Schema]] = {}
        self._patterns: dict[str, regex.Pattern[str]] = {}
        self._patterns_size = 0
        self._seconds, self._deadline = _SECONDS, 0.0
        self._bounded = cache(self._bound)
        try:
            for name, schema in schemas.items():
                self._add(name, schema)
        except InputError as error:
            raise InputError(f"{parameter} cannot be used: {error}", parameter) from None

    def _add(self, name: str, schema: Schema) -> None:
        keywords: set[str] = set()

        def prepare(each: Schema) -> Schema:
            keywords.update(each)
            if isinstance(reference := each.get("$ref"), str) and reference[:1] != "#":
                references.append(reference)
            if isinstance(own := each.get("$id", each.get("id")), str):
                ids.add(own.rstrip("#"))
            by_pattern = each.get("patternProperties")
            for pattern in (
                each.get("pattern"),
                *(by_pattern if isinstance(by_pattern, dict) else ()),
            ):
                if isinstance(pattern, str):
                    self._compile(pattern)
            # At a `$schema`, jsonschema would go over to its own validator, which has no deadline.
            return {key: value for key, value in each.items() if key != "$schema"}

        references: list[str] = []
        ids: set[str] = set()
        prepared = map_subschemas(schema, prepare)
        for reference in references:
            if reference.partition("#")[0] not in ids:
                raise InputError(f"the $ref {show(reference)} must stay within the schema")
        if {"unevaluatedProperties", "patternProperties"} <= keywords:
            raise InputError("unevaluatedProperties cannot go with patternProperties; remove one")
        named = {"$schema": str(schema.get("$schema"))}
        draft = jsonschema.validators.validator_for(named, jsonschema.Draft202012Validator)
        self._schemas[name] = draft, prepared

    def fault(self, name: str, text: str) -> str | None:
        """Say how a text fails the schema of that name, if there is one and it does."""
        if name not in self._schemas:
            return None
        draft, schema = self._schemas[name]
        validator_class, registry = self._bounded(draft), referencing.Registry[Any]()
        seconds = self._seconds + _SECONDS_PER_TEXT + len(text) * _SECONDS_PER_CHAR
        self._deadline = time.thread_time() + min(seconds, _MAX_SECONDS)
        try:
            validator = validator_class(schema, registry=registry, format_checker=_FORMATS)
            error = next(validator.iter_errors(json.loads(text, parse_float=_number)), None)
        except TimeoutError:
            return "its schema takes too long to check; simplify the schema"
        except Exception as cause:  # jsonschema trusts a schema to be well formed
            return f"it cannot be checked against its schema ({show(cause)})"
        finally:
            self._seconds = max(self._deadline - time.thread_time(), 0)
        if error is None:
            return None
        return f"it fails its schema at {error.json_path}: {error.message}"[:_MAX_MESSAGE_CHARS]

    def _compile(self, pattern: str) -> None:
        if pattern in self._patterns:
            return
        self._patterns_size += unrolled_size(pattern)
        if self._patterns_size > _MAX_PATTERNS_SIZE:
            raise InputError(
                f"with their repeats written out, its patterns have over {_MAX_PATTERNS_SIZE} "
                "parts; shorten them"
            )
        try:
            self._patterns[pattern] = regex.compile(pattern, cache_pattern=False)
        except (regex.error, RecursionError) as error:
            raise InputError(f"the pattern {show(pattern)} is not valid ({error})") from None

    def _bound(self, draft: Any) -> Any:
        """Make a draft's validator keep to the deadline. Each keyword takes about linear time."""

        def timed(keyword: _Keyword) -> _Keyword:
            def run(*arguments: Any) -> _Errors | None:
                self._seconds_left()
                return keyword(*arguments)

            return run

        def additional(validator: Any, allowed: Any, value: Any, schema: Schema) -> _Errors:
            if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
                value = {
                    key: each
                    for key, each in value.items()
                    if not any(self._matches(pattern, key) for pattern in patterns)
                }
            listed = {"properties": schema.get("properties", {})}
            return draft.VALIDATORS["additionalProperties"](validator, allowed, value, listed)

        own = {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": additional,
            "uniqueItems": _unique_items,
            "multipleOf": _multiple_of,
        }
        keywords = {name: timed(each) for name, each in (draft.VALIDATORS | own).items()}
        return jsonschema.validators.extend(draft, keywords)

    def _pattern(self, _: Any, pattern: str, value: Any, schema: Schema) -> _Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{show(value)} does not match {show(pattern)}")

    def _pattern_properties(self, validator: Any, patterns: Any, value: Any, _: Schema) -> _Errors:
        for pattern, schema in patterns.items() if isinstance(value, dict) else ():
            for key in value:
                if self._matches(pattern, key):
                    yield from validator.descend(value[key], schema, path=key)

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(self._patterns[pattern].search(text, timeout=self._seconds_left()))

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return seconds


def _unique_items(_: Any, is_wanted: bool, value: Any, schema: Schema) -> _Errors:
    items = value if is_wanted and isinstance(value, list) else []
    if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
        yield ValidationError(f"{show(value)} has an item twice")


def _multiple_of(validator: Any, unit: float, value: Any, _: Schema) -> _Errors:
    """In decimals, as the mask has it: in floats, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
        yield ValidationError(f"{value} is not a multiple of {unit}")


def _number(text: str) -> float:
    """To JSON Schema, 1.0 is 1."""
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number
