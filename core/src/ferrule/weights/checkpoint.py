"""Reading a checkpoint's tensors by name."""

import json
import math
import zipfile
import zlib
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from safetensors.torch import load_file
from torch import Tensor

from ferrule.backend import Weight

from .mapping import MappedFile
from .named import NamedTensors
from .quantized.checkpoint import QuantizedTensors
from .quantized.scheme import Scheme
from .source import ModelSource
from .stored import Stored

_MAX_HEADER_BYTES = 100_000_000  # the library's own limit


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor, which may be a view of a file: copy it to keep it."""

    def take_matrix(self, name: str, num_rows: int, width: int) -> Stored:
        """Like `take`, but in whatever format and dtype it is stored."""

    def check_all_taken(self, but: str) -> None:
        """Raise if a tensor is left whose name does not match the regular expression `but`."""


@runtime_checkable
class Reordering(Protocol):
    """A checkpoint whose `take_matrix` may have to read all rows, to put them in order."""

    def take_stored(self, name: str, num_rows: int, width: int) -> tuple[Weight, Tensor | None]:
        """The matrix unread, and where each row is in it, if they are out of order."""


def open_checkpoint(
    source: ModelSource, load_format: str, device: torch.device, scheme: Scheme | None = None
) -> Checkpoint:
    if load_format == "dummy":
        return _RandomCheckpoint(device)
    if source.gguf and load_format in ("auto", "gguf"):
        from .gguf.checkpoint import GGUFCheckpoint

        return GGUFCheckpoint(source.gguf, has_data=device.type != "meta")
    paths = source.weight_files(load_format)
    stamp = tuple((each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, paths))
    if scheme:
        return QuantizedTensors(source.name, map_files(paths), stamp, scheme)
    return NamedTensors(source.name, map_files(paths), stamp)


def stamp_of(checkpoint: Checkpoint) -> Hashable:
    """What changes when a checkpoint of plain weights is saved again."""
    return checkpoint.stamp if isinstance(checkpoint, NamedTensors) else None


def map_files(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        shard = _map_file(path)
        if repeated := shard.keys() & tensors.keys():
            raise ValueError(f"tensor {min(repeated)} is in {path} and in another shard too")
        tensors |= shard
    return tensors


def open_folder(source: ModelSource, folder: str) -> Checkpoint:
    """The weights in a folder of the model's, each named by the folder, a dot and its own name."""
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if path := source.file(f"{folder}/{filename}"):
            tensors = _map_file(path)
            return NamedTensors(source.name, {f"{folder}.{key}": x for key, x in tensors.items()})
    raise FileNotFoundError(f"model {source.name!r} has no {folder}/model.safetensors; download it")


def _map_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return _map_safetensors(path)
        contents = torch.load(
            path, lambda storage, _: storage, weights_only=True, mmap=zipfile.is_zipfile(path)
        )
        if not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in contents.items()):
            raise TypeError("it holds more than named tensors")
        return dict(contents)
    except Exception as error:  # a damaged pickle can raise anything
        legacy = (
            f". If it was saved before PyTorch 1.6, torch {torch.__version__} cannot read it "
            "safely: convert it to safetensors with an older torch"
        ) * ("zipfile format" in str(error))
        problem = f"cut off, damaged or not plain weights ({type(error).__name__})"
        if name := _first_cut_off(path):
            problem = f"cut off in tensor {name}"
        raise ValueError(
            f"cannot read {path} ({path.stat().st_size:,} bytes): it is {problem}; "
            f"download it again{legacy}"
        ) from error


def _first_cut_off(path: Path) -> str | None:
    """Of the tensors in a safetensors file whose header is sound."""
    with suppress(Exception):
        ends = {name: span.stop for name, span in _spans(path).items()}
        return min((x for x in ends if ends[x] > path.stat().st_size), key=ends.__getitem__)
    return None


def _spans(path: Path) -> dict[str, range]:
    """Where each tensor's bytes are in a safetensors file."""
    with path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        header, start = json.loads(file.read(size)), file.tell()
    header.pop("__metadata__", None)
    return {name: range(*(start + at for at in x["data_offsets"])) for name, x in header.items()}


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. Its views would hold every page until the last was dropped."""
    tensors, pages, spans = load_file(path), MappedFile(path), _spans(path)
    for name, tensor in tensors.items():
        offset = spans[name].start
        if tensor.nbytes and offset % tensor.itemsize == 0:
            tensors[name] = pages.view(offset, tensor.nbytes).view(tensor.dtype).view(tensor.shape)
    return tensors


class ShapesOnly:
    """A checkpoint with every tensor that a model asks for, and none that it can do without."""

    def __init__(self) -> None:
        self._empty = cache(partial(torch.empty, device="meta"))

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        return self._empty(shape)

    def take_matrix(self, name: str, num_rows: int, width: int) -> Weight:
        return Weight(self.take(name, num_rows, width))

    def check_all_taken(self, but: str) -> None:
        pass


class _RandomCheckpoint(ShapesOnly):
    """Seeded weights for benchmarks: one random run, repeated, so that 8B takes no time."""

    _PERIOD = 1_000_003  # a prime, so no two rows of a matrix are alike

    def __init__(self, device: torch.device) -> None:
        run = torch.randn(self._PERIOD, generator=torch.Generator().manual_seed(0))
        self._runs = (0.02 * run).bfloat16().to(device)

    def take(self, name: str, *shape: int) -> Tensor:
        """A view, since a model takes all its tensors before it copies any."""
        start = -zlib.crc32(name.encode()) % self._PERIOD
        if (stop := start + math.prod(shape)) > len(self._runs):
            self._runs = self._runs[: self._PERIOD].repeat(stop // self._PERIOD + 2)
        tensor = self._runs[start:stop].view(shape)
        is_gain = len(shape) == 1 and name.endswith(".weight")
        return tensor + 1 if is_gain else tensor
