"""What has been measured so far, in a file that is whole at every moment."""

import json
import platform
import secrets

import psutil


class Ledger:
    """It is saved after each measurement.

    Attributes:
        seed: Of the cells that are drawn afresh. A run that is resumed keeps it.
        origin: What was timed: Ferrule's source, the peer and the options. None in a new file.
        cells: By name: `host`, `limit`, and each engine's figures or why it has none.
    """

    def __init__(self, path):
        self._path = path
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.seed, self.cells = saved.get("seed", secrets.randbits(32)), saved.get("cells", {})
        self.origin = saved.get("origin")
        self._host = f"{platform.node()}, up since {psutil.boot_time() // 60:.0f}"

    def keep_to(self, origin):
        """Figures of other code, or of other settings, do not belong in one table."""
        if changed := [key for key, value in (self.origin or {}).items() if origin[key] != value]:
            raise ValueError(
                f"{self._path} was measured with other {' and '.join(changed)}; name a new file, "
                "which also draws new cases, or read this one with --report"
            )
        self.origin = origin

    def lacks(self, cell, engine, engines):
        """Half a cell from another host is no use, since a ratio needs both from one."""
        entry = self.cells.get(cell.name, {})
        done = {each for each in engines if isinstance(entry.get(each), dict)}
        return engine not in done or (len(done) < len(engines) and entry["host"] != self._host)

    def note(self, cell, **fields):
        if self.cells.get(cell.name, {}).get("host") != self._host:
            self.cells[cell.name] = {"host": self._host}
        self.cells[cell.name] |= fields
        scratch = self._path.with_suffix(".part")
        saved = {"seed": self.seed, "origin": self.origin, "cells": self.cells}
        scratch.write_text(json.dumps(saved, indent=1) + "\n")
        scratch.replace(self._path)
