"""What import-linter cannot see."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import ferrule
import ferrule.backend

CORE = Path(ferrule.__file__).parent
DEVICE = re.compile(r"(is_)?(cpu|cuda|rocm|hip|hpu|xla|tpu|xpu|mps|npu)(:\d+)?", re.IGNORECASE)


def words_in_logic(path):
    """Names, attributes and whole strings. A message may still tell a user what to install."""
    for node in ast.walk(ast.parse(path.read_text())):
        for field in ("id", "attr", "name", "value"):
            if isinstance(word := getattr(node, field, None), str):
                yield node.lineno, word


def test_the_cores_logic_names_no_device():
    found = [
        f"{path.relative_to(CORE)}:{line}: {word}"
        for path in CORE.rglob("*.py")
        for line, word in words_in_logic(path)
        if DEVICE.fullmatch(word)
    ]
    assert found == []


def test_discovery_imports_no_model_library():
    program = (
        "import sys, ferrule.engine.engine\n"
        "from importlib.metadata import entry_points\n"
        "assert [point.load() for point in entry_points(group='ferrule.backends')]\n"
        "print(*{'torch', 'transformers', 'triton'} & sys.modules.keys())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert result.stdout.strip() == b""


def test_lazy_exports_match_what_type_checkers_see():
    for package in (ferrule, ferrule.backend):
        tree = ast.parse(Path(package.__file__).read_text())
        (typed,) = [node for node in tree.body if isinstance(node, ast.If)]
        assert {alias.name for line in typed.body for alias in line.names} == set(package.__all__)
        assert all(getattr(package, name) is not None for name in package.__all__)
