"""Schemas as libraries write them: what the mask enforces, and what is checked afterwards."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from ferrule.frontend.grammars import Grammars
from ferrule.sampling_params import StructuredOutputsParams
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.scheduling.grammar.matchers import Matchers
from ferrule.text.checks import InputError
from ferrule.text.schemas.check import SchemaChecks
from ferrule.text.schemas.check_process import CheckProcess
from ferrule.text.schemas.lark_pattern import lark_pattern
from ferrule.text.schemas.structure import types
from tests.tools.rig import Masks, byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer("{{ messages }}")


@pytest.fixture(scope="module")
def grammars(tokenizer):
    with closing(Grammars(tokenizer, len(tokenizer.wrapped))) as grammars:
        yield grammars


@pytest.fixture(scope="module")
def masks(tokenizer):
    with closing(Matchers()) as matchers:
        yield Masks(matchers, tokenizer)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


EMAIL = r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"
INTEGER = {"type": "integer"}
# A schema, a valid value, one that the mask forbids, and one that only the check finds.
CASES = [
    ({"type": "string", "pattern": EMAIL}, "a.b@c.de", "a b", "a..b@c.de"),
    ({"type": "string", "pattern": r"^(\w)\1$"}, "aa", 1, "ab"),
    ({"type": "string", "format": "uri-reference"}, "../a", 1, "a b"),
    ({"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, [], {"ab": 1}),
    ({"type": "integer", "not": {"const": 3}}, 4, "a", 3),
    ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "a", 1),
    ({"properties": {"a": INTEGER}, "dependentRequired": {"a": ["b"]}}, {}, {"a": ""}, {"a": 1}),
    ({"type": "number", "multipleOf": 0.01, "if": {"minimum": 1}, "then": False}, 0.07, "a", 2),
    (
        {"type": "object", "patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}},
        {"ab": 2},
        [],
        {"ab": 1},
    ),
    (of(set[int]), [1, 2], ["a"], [1, 1]),
    (of(Path), "a/b", 1, None),
    (of(Decimal), "1.5", [], None),
    (of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {}, None),
]


@pytest.mark.parametrize(("schema", "valid", "masked", "found"), CASES)
def test_mask_and_check_together_enforce_a_schema(grammars, masks, schema, valid, masked, found):
    params = StructuredOutputsParams(json=schema)
    grammar, checks = grammars.check(params), grammars.output_checks(params)
    assert masks.accepts(grammar, json.dumps(valid))
    assert checks.fault("", json.dumps(valid)) is None
    assert not masks.accepts(grammar, json.dumps(masked))
    if found is not None:
        assert not jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker()
        ).is_valid(found)
        assert grammar.needs_check
        assert "fails its schema" in checks.fault("", json.dumps(found))


def test_a_schema_that_the_mask_enforces_is_not_checked_again(grammars):
    schema = {"properties": {"not": {"format": "date", "pattern": "^2"}}, "default": {"not": 1}}
    assert not grammars.check(StructuredOutputsParams(json=schema)).needs_check


LADDER = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)} | {"40": {}}
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/0", "$defs": {k: x | DRAFT for k, x in LADDER.items()}}, 1),
        ({"pattern": "^(a|aa)+$"}, "a" * 80 + "b"),
        (
            {"patternProperties": {"^(a|aa)+$": {}}, "additionalProperties": False},
            {"a" * 80 + "b": 1},
        ),
    ],
)
def test_a_check_that_would_take_for_ever_is_given_up(schema, value):
    assert "takes too long" in SchemaChecks({"": schema}, "it").fault("", json.dumps(value))


def test_a_slow_check_takes_none_of_the_callers_time_and_lets_others_pass(grammars):
    checks = grammars.schema_checks({"": {"$ref": "#/$defs/0", "$defs": LADDER}}, "it")
    quick = grammars.schema_checks({"": {"pattern": "^a"}}, "it")
    assert quick.fault("", '"a"') is None
    before = time.process_time()
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(checks.fault, "", json.dumps("a" * 50_000))  # it is allowed 1.1 s
        for _ in range(5):
            assert "fails its schema" in quick.fault("", '"b"')
        assert not slow.done()
        assert "takes too long" in slow.result()
    assert time.process_time() - before < 0.5


def test_a_check_whose_process_dies_fails_and_the_next_starts_another():
    with closing(CheckProcess()) as process:
        checks = SchemaChecks({"": {"$ref": "#/$defs/0", "$defs": LADDER}}, "it", process.run)
        child = process.start().process
        threading.Timer(0.1, child.kill).start()
        assert "process that checks it" in checks.fault("", json.dumps("a" * 100_000))
        child.wait()
        assert SchemaChecks({"": INTEGER}, "it", process.run).fault("", "1") is None


def test_a_malformed_schema_fails_its_check_and_raises_nothing():
    assert "cannot be checked" in SchemaChecks({"": {"$id": 1}}, "it").fault("", "1")


def test_a_pattern_that_would_fill_memory_is_refused():
    with pytest.raises(InputError, match="over 100000 parts"):
        SchemaChecks({"": {"not": {"pattern": "(a{9999}){9999}"}}}, "it")


@pytest.mark.parametrize(("index", "found"), [("1", {"null"}), ("2", set()), ("-1", set())])
def test_a_reference_may_point_into_a_list(index, found):
    root = {"anyOf": [INTEGER, {"type": "null"}]}
    assert types({"$ref": f"#/anyOf/{index}"}, root) == found


def test_no_reference_is_fetched(tmp_path):
    (file := tmp_path / "any.json").write_text("{}")
    with pytest.raises(InputError, match="must stay within"):
        SchemaChecks({"": {"not": {"$ref": file.as_uri()}}}, "it")
    assert "cannot be checked" in SchemaChecks({"": {"$dynamicRef": file.as_uri()}}, "it").fault(
        "", "1"
    )


LARK = [
    (
        '?start: "begin" LF hunk+ "end" LF?  // a comment\n'
        'hunk: "@ " /(.+)/ LF -> named\n    | ("+" | "-")~1..2 ["a".."c"] LF\n%import common.LF',
        "begin\n@ a/b.txt\n+-c\nend",
    ),
    ('start: start "," INT | INT\n%import common (INT, WS)\n%ignore WS', "1, 2" + ",3" * 20),
    ('start: term ("+" term)*\nterm: DIGIT | "(" start ")"\nDIGIT: /[0-9]/', "(1+((2)))+3"),
    ('start: "a"i start | "\\x42.\\"" | ', 'aAB."'),
]


@pytest.mark.parametrize(("grammar", "sentence"), LARK)
def test_a_lark_grammars_pattern_agrees_with_llguidance(masks, grammar, sentence):
    pattern = lark_pattern(grammar)
    assert re.fullmatch(pattern, sentence)
    assert not re.fullmatch(pattern, sentence + "?")
    for made in masks.sentences(Grammar("regex", pattern), 4):
        assert masks.accepts(grammar, made), made


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("start: a", "does not define 'a'"),
        ('start: ("a"', "belongs"),
        ("?", "ends too soon"),
        ("start: %json {}", "not plain Lark"),
        ("start: A\n%import other.A", "cannot be imported"),
        ('start: "(" start ")"', "no sentence"),
        (
            "\n".join(["start: r0", *(f"r{i}: r{i + 1} r{i + 1}" for i in range(40)), 'r40: "a"']),
            "over",
        ),
    ],
)
def test_a_bad_lark_grammar_is_refused(grammar, words):
    with pytest.raises(InputError, match=words):
        lark_pattern(grammar)
