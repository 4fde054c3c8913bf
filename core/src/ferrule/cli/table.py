"""Plain tables, which read the same in a terminal and in a log."""

from collections.abc import Callable, Sequence


def format_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    align: Callable[[str, int], str] = str.ljust,
) -> str:
    """The first column is always set to the left."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(align, cells, widths[1:])]).rstrip()
        for name, *cells in (header, *rows)
    )
