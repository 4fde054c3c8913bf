"""A ledger as a table with the worst first, and as a chart for the docs."""

import json
import math
from typing import NamedTuple

from ferrule.cli.table import format_table

_CHARTED = 12
"""The chart has so many of the worst rows, and of the best."""


class Row(NamedTuple):
    cell: str
    figure: str
    ours: float
    theirs: float
    limit: float

    @property
    def is_a_rate(self):
        return self.figure == "tokens/s"

    @property
    def ratio(self):
        """Above 1, Ferrule is the faster."""
        return self.ours / self.theirs if self.is_a_rate else self.theirs / self.ours


def sort_out(cells, ledger, peer):
    """The rows, worst first, and why each other cell has none."""
    rows, missing = [], {}
    for name in (cell.name for cell in cells):
        entry = ledger.cells.get(name, {})
        sides = {engine: entry.get(engine, "not run") for engine in ("ferrule", peer)}
        if why := [f"{engine}: {side}" for engine, side in sides.items() if isinstance(side, str)]:
            if isinstance(ours := sides["ferrule"], dict) and (rate := ours.get("tokens/s")):
                share = rate / entry["limit"]
                why.append(f"ferrule: {rate:,.1f} tokens/s, {share:.0%} of the limit")
            missing[name] = "; ".join(why)
        else:
            ours, theirs = sides.values()
            rows += [Row(name, key, ours[key], theirs[key], entry["limit"]) for key in ours]
    return sorted(rows, key=lambda row: row.ratio), missing


def table(rows, peer):
    def words(row):
        share = f"{row.ours / row.limit:.0%}" if row.is_a_rate else ""
        return [*row[:2], f"{row.ours:,.1f}", f"{row.theirs:,.1f}", f"{row.ratio:.2f}", share]

    header = ["Cell", "Figure", "Ferrule", peer, "Ratio", "Share of limit"]
    return format_table(header, list(map(words, rows)), str.ljust)


def chart(rows, peer):
    shown = rows if len(rows) <= 2 * _CHARTED else rows[:_CHARTED] + rows[-_CHARTED:]
    labels = [row.cell if row.is_a_rate else f"{row.cell}: {row.figure}" for row in shown]
    title = f"Ferrule's speed as a multiple of {peer}'s"
    if len(shown) < len(rows):
        title += f": the worst and best of {len(rows)}"
    lines = [
        f'title "{title}"',
        f"x-axis {json.dumps(labels)}",
        f"y-axis 0 --> {math.ceil(shown[-1].ratio)}",
        f"bar {[round(row.ratio, 2) for row in shown]}",
        f"line {[1] * len(shown)}",
    ]
    return "\n    ".join(["```mermaid\nxychart-beta horizontal", *lines]) + "\n```\n"
