"""Which of a repository's GGUF files a name such as "owner/model:Q4_K_M" asks for."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SPLIT = re.compile(r"(.*)-[0-9]{5}-of-(?!00000)([0-9]{5})\.gguf")
# Marks of another way to quantise to the same type: Unsloth's, and with an importance matrix.
_VARIANT = re.compile(r"[-._](ud|i1|imat|imatrix)(?=[-.])", re.IGNORECASE)
_MAX_LISTED = 30


def part_names(name: str) -> list[str]:
    """All the parts of a split model, from the name of any. A whole file is its only part."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    return [f"{split[1]}-{index + 1:05}-of-{split[2]}.gguf" for index in range(int(split[2]))]


def models_among(filenames: Iterable[str]) -> list[str]:
    """Each by its first part. Vision projectors are no models."""
    files = (name for name in filenames if name.lower().endswith(".gguf"))
    return sorted({part_names(name)[0] for name in files if "mmproj" not in name.lower()})


def choose(repository: str, tag: str, models: list[str]) -> str:
    """`tag` is a file's name, or a word of it in either case. Q4_K is no word of "x-Q4_K_M"."""
    if tag in models:
        return tag
    word = re.compile(rf"(^|[-._]){re.escape(tag)}($|[-.])", re.IGNORECASE)
    found = [name for name in models if word.search(PurePosixPath(name).name)]
    if not found:
        raise FileNotFoundError(
            f"{repository!r} has no GGUF file for {tag!r}; it has {listing(models) or 'none'}"
        )
    found = [name for name in found if not any(_is_plainer(other, name) for other in found)]
    if len(found) > 1:
        raise ValueError(
            f"{repository!r} has several GGUF files for {tag!r} ({listing(found)}); name one, "
            f"as in {f'{repository}:{found[0]}'!r}"
        )
    return found[0]


def _is_plainer(name: str, other: str) -> bool:
    """Whether the other is the same model but split, or a variant such as UD-Q4_K_M of Q4_K_M."""
    ours, theirs = (_SPLIT.sub(r"\1.gguf", PurePosixPath(n).name).lower() for n in (name, other))
    if ours == theirs:
        return len(part_names(name)) < len(part_names(other))
    return ours == _VARIANT.sub("", theirs)


def listing(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED)
