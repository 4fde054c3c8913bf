"""What the readers of the schemes share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from .matrix import ALL, Coding, Field, QuantizedMatrix

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_HEADS = "lm_head", "embed_out"
_WRAPPING = re.compile(r"^((model|language_model|backbone)\.)*")
_WRAPPINGS = (
    *("model.", "model.language_model.", "language_model.model."),
    *("language_model.", "backbone.", ""),
)


class Unreadable(Exception):
    """What is wrong with a config or a layer, as a phrase for the caller's error."""


class Layer:
    """The tensors of one matrix, by the last part of their names, such as "weight_scale".

    Attributes:
        name: Of its module.
    """

    def __init__(
        self, name: str, shape: tuple[int, int], parts: Mapping[str, Tensor], is_stacked: bool
    ) -> None:
        self.name, (self.num_rows, self.width), self.parts = name, shape, parts
        self._is_stacked = is_stacked

    def tensor(self, part: str, dtypes: Iterable[torch.dtype], *shape: int) -> Tensor:
        """With no `shape`, of any."""
        if (tensor := self.parts.get(part)) is None:
            raise self.error(part, "is missing")
        if tensor.dtype not in dtypes:
            raise self.error(part, f"has type {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if shape and tensor.shape != shape:
            raise self.error(part, f"has shape {[*tensor.shape]}, not {[*shape]}")
        return tensor

    def grid(self, covers: tuple[int, int]) -> tuple[int, int]:
        """How many scales it has each way. The last may cover fewer."""
        return -(-self.num_rows // covers[0]), -(-self.width // covers[1])

    def scales(
        self, part: str, covers: tuple[int, int], dtypes: Iterable[torch.dtype] = FLOATS
    ) -> Field:
        """Writers differ in the axes of size 1 that they keep."""
        tensor, shape = self.tensor(part, dtypes), self.grid(covers)
        if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
            rows, columns = ("all" if size == ALL else size for size in covers)
            raise self.error(
                part,
                f"has shape {[*tensor.shape]}, not {[*shape]}: one for {rows} of {self.num_rows} "
                f"rows by {columns} of {self.width} columns",
            )
        return Field(tensor.reshape(shape), covers)

    def check_divides(self, part: str, group: int) -> None:
        if group != ALL and self.width % group:
            raise self.error(
                part, f"is for groups of {group}, which do not divide its {self.width} columns"
            )

    def matrix(self, coding: Coding, codes: Field, scales: Field, **others: Any) -> QuantizedMatrix:
        rows, columns = torch.arange(self.num_rows), range(self.width)
        return QuantizedMatrix(coding, rows, columns, codes, scales, **others)

    def error(self, part: str, problem: str) -> Unreadable:
        ending = part.removeprefix("weight") if self._is_stacked else f".{part}"
        return Unreadable(f"tensor {self.name}{ending} {problem}")


class Scheme(ABC):
    """A `quantization_config`. A checkpoint's own tensors say which layers were left alone."""

    parts: ClassVar[tuple[str, ...]]
    """The tensors that a layer may have."""
    ignored: Iterable[str] = ()
    """The modules that the config says were left alone."""
    reaches_head = False
    """Whether the head is quantised as any layer is, unless the config leaves it alone by name."""

    @abstractmethod
    def coding(self, name: str) -> Coding:
        """Of that module, if it is quantised."""

    @abstractmethod
    def read(self, layer: Layer) -> QuantizedMatrix: ...

    def expected_coding(self, name: str) -> Coding | None:
        """By the config alone, for a plan or for random weights."""
        is_ignored = any(x.match(each) for each in spellings(name) for x in self._ignored)
        return None if is_ignored else self.coding(name)

    def expected_vocabulary_coding(self, name: str) -> Coding | None:
        """The same for the head or an embedding, which a tied head shares."""
        is_head = name.rpartition(".")[2] in _HEADS
        return self.expected_coding(name) if is_head and self.reaches_head else None

    @cached_property
    def _ignored(self) -> list[re.Pattern[str]]:
        """Writers give a regular expression, or a run of a name's parts, perhaps with wildcards."""
        names = [x.strip(".") for x in self.ignored if not x.startswith("re:")]
        runs = [re.escape(x).replace(r"\*", ".*") for x in names]
        texts = [x.removeprefix("re:") for x in self.ignored if x.startswith("re:")]
        return [re.compile(x) for x in (*texts, rf"(.*\.)?({'|'.join(runs)})(\.|$)")]


def spellings(name: str) -> list[str]:
    """A module's name, and then those that a config may have for it.

    A writer lists modules as they were in memory, and a wrapper's text model is saved under other
    names too. A plan has no tensors to tell it which.
    """
    inner = _WRAPPING.sub("", name)
    return [name, *(start + inner for start in _WRAPPINGS)]


def setting(
    config: Mapping[str, Any], key: str, choices: Iterable[Any], default: Any = None
) -> Any:
    value = default if config.get(key) is None else config[key]
    if value not in (choices := tuple(choices)):
        raise Unreadable(f"{key}={value!r}, where Ferrule reads {' or '.join(map(repr, choices))}")
    return value


def section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key) or {}, dict):
        raise Unreadable(f"{key}={value!r}, which must be an object")
    return value


def group_size(config: Mapping[str, Any], default: int | None = None) -> int:
    size = config.get("group_size", default)
    if type(size) is not int or (size < 1 and size != -1):
        raise Unreadable(f"group_size={size!r}, which must be a positive integer, or -1 for a row")
    return ALL if size == -1 else size


def block_size(config: Mapping[str, Any], key: str) -> tuple[int, int]:
    match config.get(key):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise Unreadable(f"{key}={config.get(key)!r}, which must be two positive integers")


def patterns(config: Mapping[str, Any], *keys: str) -> list[str]:
    found: list[str] = []
    for key in keys:
        names = config.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise Unreadable(f"{key}={names!r}, which must be a list of names")
        found += names
    for name in found:
        if name.startswith("re:"):
            regular_expression(name[3:])
    return found


def regular_expression(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise Unreadable(f"{text!r}, which is no regular expression ({error})") from error
