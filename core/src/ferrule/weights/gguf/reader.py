"""The header of a GGUF file: its metadata, and where each tensor lies. No torch is imported.

Every count and offset is checked against the file's size before it is used, so a damaged file
fails at once. Arrays, which are nearly all of a header, are stepped over until someone asks.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

T = TypeVar("T")

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_DIMS = 4
_MAX_COUNT = 2**22  # of keys, of tensors, or of the strings of an array
_MAX_STRING_BYTES = 2**27

_LENGTH = struct.Struct("<Q")
_SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True, repr=False)
class Array:
    path: Path
    offset: int
    num_bytes: int
    length: int
    item_type: GGUFValueType

    def read(self) -> list[Any]:
        """Strings come as bytes: a vocabulary need not be valid UTF-8."""
        data = _read(self.path, self.offset, self.num_bytes)
        if self.item_type != GGUFValueType.STRING:
            return np.frombuffer(data, f"<{_SCALARS[self.item_type]}").tolist()
        items, end = [], 0
        for _ in range(self.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            items.append(data[start:end])
        return items

    def __repr__(self) -> str:
        return f"[{self.length} of {self.item_type.name}]"


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    offset: int
    """From the start of the file."""
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, rows first, which is the reverse of the file's."""

    @property
    def num_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes

    def read(self) -> bytes:
        return _read(self.path, self.offset, self.num_bytes)


@dataclass(frozen=True)
class GGUFFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @classmethod
    def read(cls, path: Path) -> "GGUFFile":
        """One file by itself, even if it is a part of several."""
        with path.open("rb") as file:
            if (start := file.read(24))[: len(_MAGIC)] != _MAGIC:
                found = f"begins with {start!r}" if start else "is empty"
                raise ValueError(f"{path} is not a GGUF file: it {found}; download it again")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).parse()

    def joined(self, others: Sequence["GGUFFile"]) -> "GGUFFile":
        """The whole model, of which this is the first part. Only that has the metadata."""
        tensors: dict[str, TensorInfo] = {}
        for index, part in enumerate((self, *others)):
            place = part.get("split.no", int, 0), part.get("split.count", int, 1) or 1
            if place != (index, 1 + len(others)):
                raise part.error(
                    f"it is part {place[0] + 1} of {place[1]}, where part {index + 1} of "
                    f"{1 + len(others)} was expected; keep the parts' names, and pass the first"
                )
            if repeated := tensors.keys() & part.tensors.keys():
                raise part.error(f"tensor {min(repeated)!r} is in an earlier part too")
            tensors |= part.tensors
        if (expected := self.get("split.tensors.count", int, len(tensors))) != len(tensors):
            raise self.error(
                f"its parts hold {len(tensors)} tensors, not {expected}; download them again"
            )
        return GGUFFile(self.path, self.metadata, tensors)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """With no default, the key must be there."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"its metadata has no {key}")
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(f"its {key} is {value!r:.80}, which is no {kind.__name__}")
        return value

    def array(self, key: str, kind: type[T]) -> list[T]:
        items = self.get(key, Array).read()
        if items and type(items[0]) is not kind and (kind, type(items[0])) != (float, int):
            raise self.error(f"its {key} is {self.metadata[key]}, not an array of {kind.__name__}")
        return items

    def error(self, problem: str) -> ValueError:
        return ValueError(f"cannot load {self.path}: {problem}")


def _read(path: Path, offset: int, num_bytes: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(num_bytes)


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._position = len(_MAGIC)
        self._subject = "the header"

    def parse(self) -> GGUFFile:
        if (version := self._number("I")) not in _VERSIONS:
            is_swapped = int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS
            raise ValueError(
                f"cannot load {self._path}: it is "
                f"{'big-endian' if is_swapped else f'GGUF version {version}'}, and only "
                "little-endian files of versions 2 and 3 are supported; convert the model again"
            )
        num_tensors, num_keys = self._count("tensors"), self._count("keys")
        metadata: dict[str, Any] = {}
        for index in range(num_keys):
            key = self._name("key", index, metadata)
            metadata[key] = self._value()
        entries: dict[str, tuple[int, GGMLQuantizationType, tuple[int, ...]]] = {}
        for index in range(num_tensors):
            name = self._name("tensor", index, entries)
            entries[name] = self._tensor()

        self._subject = "general.alignment"
        alignment = metadata.get(self._subject, GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 8 or alignment % 8:
            raise self._damaged(f"is {alignment!r:.80}, not a multiple of 8")
        start = self._position + -self._position % alignment
        tensors = {
            name: TensorInfo(self._path, start + offset, kind, shape)
            for name, (offset, kind, shape) in entries.items()
        }
        self._check_places(tensors, alignment)
        return GGUFFile(self._path, metadata, tensors)

    def _name(self, kind: str, index: int, earlier: dict[str, Any]) -> str:
        self._subject = f"the name of {kind} {index}"
        name = self._string()
        self._subject = f"{kind} {name!r:.80}"
        if name in earlier:
            raise self._damaged("comes twice")
        return name

    def _value(self) -> Any:
        kind = self._value_type()
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            return self._array()
        value = self._number(_SCALARS[kind])
        # The shortest decimal that rounds to it, as the config had it: 1e-05, not 9.99999974e-06.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _array(self) -> Array:
        kind = self._value_type()
        if kind == GGUFValueType.ARRAY:
            raise self._damaged("is an array of arrays")
        length, start = self._count("items"), self._position
        if kind == GGUFValueType.STRING:
            self._skip_strings(length)
        else:
            self._skip(length * struct.calcsize(f"<{_SCALARS[kind]}"))
        return Array(self._path, start, self._position - start, length, kind)

    def _skip_strings(self, count: int) -> None:
        data, end, unpack = self._data, self._position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + unpack(data, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self._skip(end - self._position)

    def _tensor(self) -> tuple[int, GGMLQuantizationType, tuple[int, ...]]:
        if not 1 <= (num_dims := self._number("I")) <= _MAX_DIMS:
            raise self._damaged(f"has {num_dims} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(num_dims)]))
        if (code := self._number("I")) not in GGML_QUANT_SIZES:
            raise ValueError(
                f"cannot load {self._path}: {self._subject} has type {code}, which the gguf "
                "package does not know; upgrade that, or use a file of another type"
            )
        kind = GGMLQuantizationType(code)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"has shape {list(shape)}, which {kind.name} cannot hold")
        return self._number("Q"), kind, shape

    def _check_places(self, tensors: dict[str, TensorInfo], alignment: int) -> None:
        in_order = sorted(tensors.items(), key=lambda item: item[1].offset)
        for (name, tensor), (next_name, following) in pairwise(in_order):
            self._subject = f"tensor {name!r:.80}"
            if tensor.offset + tensor.num_bytes > following.offset:
                raise self._damaged(f"overlaps {next_name!r:.80}")
        for name, tensor in reversed(in_order):
            self._subject = f"tensor {name!r:.80}"
            if tensor.offset % alignment:
                raise self._damaged(f"is not aligned to {alignment} bytes")
            self._check_end(tensor.offset + tensor.num_bytes)

    def _value_type(self) -> GGUFValueType:
        code = self._number("I")
        try:
            return GGUFValueType(code)
        except ValueError:
            raise self._damaged(f"has the unknown type {code}") from None

    def _count(self, what: str, limit: int = _MAX_COUNT) -> int:
        if (count := self._number("Q")) > limit:
            raise self._damaged(f"claims {count:,} {what}")
        return count

    def _string(self) -> str:
        start = self._skip(self._count("bytes", _MAX_STRING_BYTES))
        try:
            return self._data[start : self._position].decode()
        except UnicodeDecodeError:
            raise self._damaged("is not UTF-8") from None

    def _number(self, code: str) -> Any:
        start = self._skip(struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{code}", self._data, start)[0]

    def _skip(self, num_bytes: int) -> int:
        """Returns where those bytes start."""
        start = self._position
        self._position += num_bytes
        self._check_end(self._position)
        return start

    def _check_end(self, end: int) -> None:
        if end > len(self._data):
            raise ValueError(
                f"{self._path} is cut off or damaged: it has {len(self._data):,} bytes, and "
                f"{self._subject} needs {end:,}; download it again"
            )

    def _damaged(self, problem: str) -> ValueError:
        return ValueError(f"{self._path} is damaged: {self._subject} {problem}; download it again")
