"""What import-linter cannot see."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import ferrule
import ferrule.backend
import ferrule.models

CORE = Path(ferrule.__file__).parent
DEVICE = re.compile(r"(is_)?(cpu|cuda|rocm|hip|hpu|xla|tpu|xpu|mps|npu)(:\d+)?", re.IGNORECASE)
CGROUP_CONTROLLER = "cgroups.py", "cpu"  # the kernel's name for it, and no device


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
        if DEVICE.fullmatch(word) and (path.name, word) != CGROUP_CONTROLLER
    ]
    assert found == []


def test_discovery_imports_no_model_library():
    program = (
        "import sys, ferrule.scheduling.engine\n"
        "from importlib.metadata import entry_points\n"
        "assert [point.load() for point in entry_points(group='ferrule.backends')]\n"
        "print(*{'torch', 'transformers', 'triton'} & sys.modules.keys())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert result.stdout.strip() == b""


def test_every_lazy_export_loads():
    for package in (ferrule, ferrule.backend, ferrule.models):
        assert package.__all__
        assert all(getattr(package, name) is not None for name in package.__all__)


def test_no_modules_import_each_other_in_a_circle():
    """Imports for type checking count too."""
    graph = grimp.build_graph("ferrule", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # it raises for a circle
    assert order.index("ferrule.models.loader") < order.index("ferrule.models.family")
    for lazy in ("ferrule.backend", "ferrule.models"):  # whose stubs import their own modules
        assert not [name for name in imports if name.startswith(lazy) and lazy in imports[name]]
