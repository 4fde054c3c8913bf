"""What an output must look like: vLLM's `StructuredOutputsParams`."""
# ruff: noqa: RUF009  (`option` makes a dataclass field)

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from ferrule.text import checks
from ferrule.text.checks import InputError

from .options import check_options, option, unsupported_option

KINDS = ("json", "regex", "choice", "grammar", "json_object")


def _schema(name: str, value: Any) -> str | dict[str, Any]:
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if not isinstance(value, str | Mapping):
        raise checks.invalid(name, value, "a JSON schema, as a dict or as text")
    return checks.text(name, value) if isinstance(value, str) else dict(value)


def _choices(name: str, value: Any) -> list[str]:
    if not (listed := checks.items(name, value)):
        raise checks.invalid(name, value, "a list of at least one string")
    return [checks.text(f"{name}[{i}]", each, may_be_empty=True) for i, each in enumerate(listed)]


@dataclass
class StructuredOutputsParams:
    """Exactly one of the first five. Whether it compiles is found when a request is made."""

    json: str | dict[str, Any] | None = option(None, _schema, "a JSON schema, or a pydantic model")
    regex: str | None = option(None, checks.text, "a regular expression for the whole output")
    choice: list[str] | None = option(None, _choices, "the output is one of these")
    grammar: str | None = option(None, checks.text, "a grammar in Lark or GBNF")
    json_object: bool | None = option(None, checks.flag, "any JSON object")
    structural_tag: str | None = unsupported_option(None, "structural tags")
    disable_any_whitespace: bool = option(False, checks.flag, "no whitespace between JSON's parts")
    whitespace_pattern: str | None = option(None, checks.text, "the whitespace between them")
    disable_additional_properties: bool = unsupported_option(False, "rewriting a schema")

    def __post_init__(self) -> None:
        check_options(self)
        given = [kind for kind in KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            raise InputError(
                f"structured outputs take exactly one of {', '.join(KINDS)}, and "
                f"{' and '.join(given) or 'none'} came",
                "structured_outputs",
            )

    @classmethod
    def from_optional(cls, **options: Any) -> Self | None:
        """None if nothing constrains the output."""
        is_empty = all(options.get(kind) in (None, False) for kind in (*KINDS, "structural_tag"))
        return None if is_empty else cls(**options)


def structured_outputs(name: str, value: Any) -> StructuredOutputsParams | None:
    """A checked copy. The fields may also come as a dict."""
    if isinstance(value, StructuredOutputsParams):
        return replace(value)
    if not isinstance(value, Mapping):
        raise checks.invalid(name, value, "a StructuredOutputsParams, or a dict of its fields")
    known = [field.name for field in fields(StructuredOutputsParams)]
    for key in value:
        checks.choice(f"{name}[key]", key, known)
    try:
        return StructuredOutputsParams.from_optional(**value)
    except InputError as error:
        raise InputError(f"in {name}, {error}", name) from None
