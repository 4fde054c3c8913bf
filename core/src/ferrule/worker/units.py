"""Sizes and dtypes, as messages show them. Nothing here imports torch."""


def format_bytes(num_bytes: int) -> str:
    num_bytes = max(num_bytes, 0)
    unit, size = next(
        (unit, size)
        for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
        if num_bytes >= size or unit == "KiB"
    )
    return f"{num_bytes / size:.1f} {unit}"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
