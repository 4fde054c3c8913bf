"""How each family of models writes a tool call."""

from dataclasses import dataclass

NAME_END = "[ARGS]"
ID_START = "[CALL_ID]"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments. This is what stands around it."""

    opening: str = ""
    closing: str = ""
    separator: str = "\n"
    arguments_key: str = "arguments"
    may_be_bare: bool = False
    """A reply may begin with a call that has no opening."""
    is_list: bool = False
    """One opening comes before a JSON list of all the calls."""
    may_lead_with_name: bool = False
    """A call may also be `name[ARGS]{...}`."""
    has_short_ids: bool = False
    """The template takes only ids of nine letters and digits."""

    @property
    def markers(self) -> list[str]:
        inner = (NAME_END, ID_START) if self.may_lead_with_name else ()
        return [marker for marker in (self.opening, self.closing, *inner) if marker]


PLAIN = ToolFormat(may_be_bare=True)
"""For calls that a grammar forces on a model whose own format is not known."""

_LLAMA = ToolFormat(
    opening="<|python_tag|>", separator="; ", arguments_key="parameters", may_be_bare=True
)
TOOL_FORMATS = {
    "hermes": ToolFormat(opening="<tool_call>", closing="</tool_call>"),
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": ToolFormat(
        opening="[TOOL_CALLS]",
        separator=", ",
        is_list=True,
        may_lead_with_name=True,
        has_short_ids=True,
    ),
}
