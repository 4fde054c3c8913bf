"""docs/writing-a-backend.md, followed to the letter outside the checkout."""

import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from ferrule.conformance import CHECKS

TUTORIAL = Path(__file__).parents[2] / "docs" / "writing-a-backend.md"
BLOCK = re.compile(
    r"(?:^`(?P<path>\S+)`:\n\n)?^```(?P<language>\w+)\n(?P<text>.*?)^```", re.M | re.S
)


def follow(outside):
    """Yields what each block of commands prints."""
    for block in BLOCK.finditer(TUTORIAL.read_text()):
        if block["language"] == "sh":
            yield outside.run(block["text"])
        else:
            assert block["path"], "every block of code is a file to write"
            (outside.folder / block["path"]).write_text(block["text"])


def test_the_tutorial_ends_in_a_working_wheel(outside):
    started, answer, checked, published = follow(outside)
    assert re.search(r"^acme +usable by name", started, re.M)
    assert answer.strip() == "The capital of France is Paris."
    count = sum(check.name.startswith("model/llama/float32/") for check in CHECKS)
    assert re.search(rf"^memory +pass +3 +0 +0\n^model +pass +{count} +0 +0", checked, re.M)
    assert re.search(r"(?s)\nbuffers +pass .*\n1 +32 +8 .*It fits", checked)
    assert re.search(r"(?ms)^ferrule-acme +0\.1\.0.*^acme +usable.* PyTorch on the host", published)
    where = outside.run("python -c 'import ferrule_acme; print(ferrule_acme.__file__)'")
    assert "environment" in Path(where).parts
    assert "acme" not in entry_points(group="ferrule.backends").names


@pytest.mark.slow
def test_the_tutorials_backend_passes_the_whole_suite(outside):
    list(follow(outside))
    assert " 0 were not run" in outside.run("ferrule backend check acme")


@pytest.mark.slow
def test_a_new_package_passes_its_own_tests(outside):
    outside.run("ferrule backend new acme-2; cd ferrule-acme-2; python -m pip install -e .")
    assert " passed" in outside.run("python -m pytest --quiet")
