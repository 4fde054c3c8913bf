"""Plain tables, which read the same in a terminal and in a log."""

from collections.abc import Callable, Sequence


def format_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    align: Callable[[str, int], str] = str.ljust,
    *,
    num_left: int = 1,
) -> str:
    """The first `num_left` columns are set to the left, and the others by `align`."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            (
                *map(str.ljust, row, widths[:num_left]),
                *map(align, row[num_left:], widths[num_left:]),
            )
        ).rstrip()
        for row in (header, *rows)
    )
