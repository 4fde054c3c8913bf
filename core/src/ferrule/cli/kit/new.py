"""`ferrule backend new`: a package that works as it is."""

import argparse
import re
import shlex
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import Any

from ferrule import __version__
from ferrule.backend import API_VERSION
from ferrule.text import checks

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "__init__.py": "src/$module/__init__.py",
    "plugin.py": "src/$module/plugin.py",
    "backend.py": "src/$module/backend.py",
    "test_backend.py": "tests/test_backend.py",
}
# The stand-in for a compiler copies the whole cache in each step.
_SMALL_CACHE = " --max-model-len 256 --kv-cache-memory-bytes 50M"


def add_commands(commands: Any) -> None:
    summary = "write an installable package ferrule-NAME, with tests"
    parser = commands.add_parser("new", help=summary, description=summary)
    parser.add_argument("name", metavar="NAME", help="what users will pass as --device")
    parser.add_argument(
        "--directory", type=Path, metavar="DIR", help="where to write it (default: ferrule-NAME)"
    )
    parser.add_argument(
        "--compiled", action="store_true", help="for a chip with its own compiler and memory"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    name = _checked(args.name)
    folder = (args.directory or Path(f"ferrule-{name}")).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in the way; remove it, or pass another --directory")
    words = {
        "name": name,
        "module": f"ferrule_{name.replace('-', '_')}",
        "Class": f"{name.title().replace('-', '')}Backend",
        "api_version": API_VERSION,
        "version": __version__,
        "flags": f"--device {name}" + _SMALL_CACHE * args.compiled,
    }
    for source, target in _FILES.items():
        if args.compiled and source == "backend.py":
            source = "compiled_backend.py"
        template = resources.files(__name__.rpartition(".")[0]) / "template" / f"{source}.in"
        path = folder / Template(target).substitute(words)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(template.read_text("utf-8")).substitute(words), "utf-8")
    print(
        f"Wrote {folder}. Next:\n\n"
        f"    python -m pip install --editable {shlex.quote(str(folder.resolve()))}\n"
        f'    ferrule generate {words["flags"]} "Why is the sky blue?"\n'
        f"    ferrule backend check {name}"
    )
    return 0


def _checked(name: str) -> str:
    if not re.fullmatch("[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 32:
        raise ValueError(
            f"the name {checks.show(name)} must be up to 32 lower-case letters and digits, "
            "starting with a letter, with single dashes between words: like 'acme' or 'acme-2'"
        )
    if name == "auto" or name in metadata.entry_points(group="ferrule.backends").names:
        raise ValueError(f"--device {name} already has a meaning here; choose another name")
    return name
