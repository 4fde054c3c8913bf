import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest


class Outside:
    """A shell in an empty folder, with an environment that sees ours and installs into its own."""

    def __init__(self, root):
        home, self.folder = root / "environment", root / "work"
        self.folder.mkdir()
        venv.create(home, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
        lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
        (packages / "outer.pth").write_text("".join(lines))
        command = home / "bin" / "ferrule"
        command.write_text('#!/bin/sh\nexec python -m ferrule "$@"\n')
        command.chmod(0o755)
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
            "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this backwards: 0 turns isolation off
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }

    def run(self, script):
        """What the commands print. A `cd` holds for later scripts too."""
        result = subprocess.run(
            ["bash", "-euc", f"{script}\npwd"],
            cwd=self.folder,
            env=self._variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"
        output, _, folder = result.stdout.rstrip("\n").rpartition("\n")
        self.folder = Path(folder)
        return output


@pytest.fixture
def outside(tmp_path):
    return Outside(tmp_path)


@pytest.fixture
def ferrule(capsys):
    """Runs the command in this process, and returns its exit status, stdout and stderr."""
    from ferrule.cli import main

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds a real entry point for a plugin module with the given source, for one test."""

    def install(name, source):
        module, info = f"plugin_{name}", tmp_path / "site" / f"plugin_{name}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: plugin-{name}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[ferrule.backends]\n{name} = {module}\n")
        (info.parent / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        return info

    yield install
    for module in [name for name in sys.modules if name.startswith("plugin_")]:
        del sys.modules[module]
