"""What constrains a sample."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json", "regex", "grammar"]
    """"grammar" is Lark or GBNF."""
    text: str
    thinking: str = ""
    """Lark whose rule `thinking` comes first, if there is any."""
    nbytes: int = field(default=0, compare=False)
    """The memory that its trial compilation took."""
    is_shared: bool = field(default=False, compare=False)
    """Whether requests that have this very object share a compilation.

    It pays only for a costly grammar, as their masks are then computed one at a time.
    """
    needs_check: bool = False
    """Whether it allows more than the schema that it was made from."""


SPECIAL = b"\xff"
