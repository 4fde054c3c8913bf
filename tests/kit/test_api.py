"""The promise to vendors: what api.txt lists keeps working."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import ferrule.backend
from tests.kit.api_snapshot import current, describe_class, recorded


def test_nothing_is_removed_or_changed():
    assert recorded()
    lost = "\n".join(sorted(recorded() - current()))
    assert not lost, (
        f"Published backends rely on these, which are gone or changed:\n{lost}\n"
        "Put them back, and add a new method or a field with a default instead."
    )


def test_additions_are_deliberate():
    new = "\n".join(sorted(current() - recorded()))
    assert not new, (
        f"These are new:\n{new}\nIf they are to be public for good, record them with "
        "`python -m tests.kit.api_snapshot` and describe them in docs/backend-api.md."
    )


def test_the_reference_names_every_export():
    text = (Path(__file__).parents[2] / "docs" / "backend-api.md").read_text()
    assert [n for n in ferrule.backend.__all__ if not re.search(rf"`@?{n}\b", text)] == []


def test_help_shows_all_that_is_said_of_a_class():
    """It drops a string that stands under an attribute."""
    exports = [getattr(ferrule.backend, name) for name in ferrule.backend.__all__]
    for each in filter(inspect.isclass, exports):
        _, *members = ast.parse(inspect.getsource(each)).body[0].body
        assert not any(isinstance(node, ast.Expr) for node in members), each


PART = """
@dataclass(kw_only=True)
class Part:
    size: int
    depth: int = 1
    kind: Literal["a", "b"] = "a"
    def __init__(self, setup, fast=False): self.setup = setup
    def run(self, x: int) -> int: ...
"""


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("def run", "def go", True),
        ("x: int)", "x: int, y=0)", True),
        ("-> int", "-> str", True),
        ("depth: int = 1", "depth: int = 2", True),
        ("size: int", "size: int; width: int", True),
        ("self.setup", "self._setup", True),
        ("setup, fast", "setup, chip, fast", True),
        ("fast=False", "slow=True, fast=False", True),
        (', "b"]', "]", True),
        ('"b"]', '"b", "c"]', False),
        ("size: int", "size: int; width: int = 0", False),
        ("fast=False", "fast=False, *, slow=True", False),
        ("    def run", "    def stop(self): ...\n    def run", False),
    ],
)
def test_the_snapshot_tells_a_break_from_an_addition(old, new, breaks):
    before, after = (
        set(describe_class("Part", ast.parse(source).body[0]))
        for source in (PART, PART.replace(old, new))
    )
    assert before != after
    assert bool(before - after) == breaks
