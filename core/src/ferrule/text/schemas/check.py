"""Checking a finished text against its schema, in bounded time and with no network."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import jsonschema
import referencing
import regex
from jsonschema import ValidationError

from ..checks import InputError, show
from ..work import SCHEMAS, count_steps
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

_deadline = ContextVar[float]("deadline")
"""Of the check that this thread runs, by its own processor time."""


class Check(NamedTuple):
    schema: str
    """As JSON."""
    text: str
    seconds: float
    """The processor time that it may take."""


class Verdict(NamedTuple):
    fault: str | None
    seconds_left: float


def run_check(check: Check) -> Verdict:
    validator = _validator(check.schema)
    _deadline.set(time.thread_time() + check.seconds)
    return Verdict(validator.fault(check.text), max(_deadline.get() - time.thread_time(), 0))


class SchemaChecks:
    """The checks of one request. They take turns, as they share its allowance of time."""

    def __init__(
        self,
        schemas: Mapping[str, Schema],
        parameter: str,
        run: Callable[[Check], Verdict] = run_check,
    ) -> None:
        """Raises `InputError`, blaming `parameter`, for a schema that could not be checked."""
        self._schemas = {name: json.dumps(schema) for name, schema in schemas.items()}
        self._run, self._seconds = run, _SECONDS
        patterns = _Patterns()  # one limit for all of them
        try:
            for schema in schemas.values():
                _prepare(schema, patterns)
        except InputError as error:
            raise InputError(f"{parameter} cannot be used: {error}", parameter) from None

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def fault(self, name: str, text: str) -> str | None:
        """Say how a text fails the schema of that name, if it does. That may take seconds."""
        seconds = self._seconds + _SECONDS_PER_TEXT + len(text) * _SECONDS_PER_CHAR
        check = Check(self._schemas[name], text, min(seconds, _MAX_SECONDS))
        fault, self._seconds = self._run(check)
        return fault


class _Patterns:
    """Compiled patterns, within a limit on their size, whose matches keep to the deadline."""

    def __init__(self) -> None:
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._size = 0

    def add(self, pattern: str) -> None:
        if pattern in self._compiled:
            return
        self._size += unrolled_size(pattern)
        if self._size > _MAX_PATTERNS_SIZE:
            raise InputError(
                f"with their repeats written out, its patterns have over {_MAX_PATTERNS_SIZE} "
                "parts; shorten them"
            )
        count_steps(SCHEMAS, 5 * len(pattern))
        try:
            self._compiled[pattern] = regex.compile(pattern, cache_pattern=False)
        except (regex.error, RecursionError) as error:
            raise InputError(f"the pattern {show(pattern)} is not valid ({error})") from None

    def matches(self, pattern: str, text: str) -> bool:
        while True:
            seconds = _seconds_left()
            with suppress(TimeoutError):  # regex's clock counts the other threads' time too
                return bool(self._compiled[pattern].search(text, timeout=seconds))


def _prepare(schema: Schema, patterns: _Patterns) -> Schema:
    """Give a schema as a validator takes it, and compile its patterns. Raises `InputError`."""
    keywords: set[str] = set()
    references: list[str] = []
    ids: set[str] = set()

    def prepare(each: Schema) -> Schema:
        keywords.update(each)
        if isinstance(reference := each.get("$ref"), str) and reference[:1] != "#":
            references.append(reference)
        if isinstance(own := each.get("$id", each.get("id")), str):
            ids.add(own.rstrip("#"))
        by_pattern = each.get("patternProperties")
        for pattern in (each.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())):
            if isinstance(pattern, str):
                patterns.add(pattern)
        # At a `$schema`, jsonschema would go over to its own validator, which has no deadline.
        return {key: value for key, value in each.items() if key != "$schema"}

    prepared = map_subschemas(schema, prepare)
    for reference in references:
        if reference.partition("#")[0] not in ids:
            raise InputError(f"the $ref {show(reference)} must stay within the schema")
    if {"unevaluatedProperties", "patternProperties"} <= keywords:
        raise InputError("unevaluatedProperties cannot go with patternProperties; remove one")
    return prepared


class _Validator:
    """jsonschema's validator of one schema, made to keep to the deadline."""

    def __init__(self, source: str) -> None:
        schema, self._patterns = json.loads(source), _Patterns()
        self._schema = _prepare(schema, self._patterns)
        named = {"$schema": str(schema.get("$schema"))}
        draft = jsonschema.validators.validator_for(named, jsonschema.Draft202012Validator)
        self._class = self._bound(draft)

    def fault(self, text: str) -> str | None:
        registry = referencing.Registry[Any]()
        try:
            validator = self._class(self._schema, registry=registry, format_checker=_FORMATS)
            error = next(validator.iter_errors(json.loads(text, parse_float=_number)), None)
        except TimeoutError:
            return "its schema takes too long to check; simplify the schema"
        except Exception as cause:  # jsonschema trusts a schema to be well formed
            return f"it cannot be checked against its schema ({show(cause)})"
        if error is None:
            return None
        return f"it fails its schema at {error.json_path}: {error.message}"[:_MAX_MESSAGE_CHARS]

    def _bound(self, draft: Any) -> Any:
        """Look at the clock before each keyword, which takes about linear time."""

        def timed(keyword: _Keyword) -> _Keyword:
            def run(*arguments: Any) -> _Errors | None:
                _seconds_left()
                return keyword(*arguments)

            return run

        def additional(validator: Any, allowed: Any, value: Any, schema: Schema) -> _Errors:
            if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
                value = {
                    key: each
                    for key, each in value.items()
                    if not any(self._patterns.matches(pattern, key) for pattern in patterns)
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
        if isinstance(value, str) and not self._patterns.matches(pattern, value):
            yield ValidationError(f"{show(value)} does not match {show(pattern)}")

    def _pattern_properties(self, validator: Any, patterns: Any, value: Any, _: Schema) -> _Errors:
        for pattern, schema in patterns.items() if isinstance(value, dict) else ():
            for key in value:
                if self._patterns.matches(pattern, key):
                    yield from validator.descend(value[key], schema, path=key)


_validator = lru_cache(16)(_Validator)


def _seconds_left() -> float:
    if (seconds := _deadline.get() - time.thread_time()) <= 0:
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
