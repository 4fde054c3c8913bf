"""Finding a model's files, in a folder or on the Hugging Face hub. Nothing here imports torch."""

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from .gguf import choice
from .hub import Snapshot, files_in, has_weights

if TYPE_CHECKING:
    from .gguf.reader import GGUFFile

_WEIGHT_FILES = {
    "auto": ("model.safetensors", "pytorch_model.bin"),
    "safetensors": ("model.safetensors",),
    "pt": ("pytorch_model.bin",),
    # Mistral's repositories hold the same weights twice, in their own format and in this one.
    "mistral": ("model.safetensors",),
}
LOAD_FORMATS = (*_WEIGHT_FILES, "gguf", "dummy")
_NAMING_GGUF = "pass a .gguf file, or a repository and a type as in 'owner/model:Q4_K_M'"


@dataclass(frozen=True)
class ModelSource:
    """All files of one source are of one commit. `pinned` extends that to its copies."""

    name: str
    """A folder, a GGUF file, "owner/model" on the hub, or "owner/model:Q4_K_M" for its GGUF."""
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @property
    def commit(self) -> str | None:
        """What `revision` stands for on the hub. A local model has none."""
        return self._store.commit if isinstance(self._store, Snapshot) else None

    @property
    def has_local_weights(self) -> bool:
        """Whether weights are on this machine, so that loading it begins no download."""
        return bool(self.gguf) or has_weights(self._store.folder)

    def pinned(self, load_format: str = "dummy") -> "ModelSource":
        """The same source with its commit for a revision, for other processes to load from.

        They will not know the branch. So if it has moved, the update is fetched here: with the
        weights of `load_format`, if the cache had the old ones.
        """
        if not isinstance(store := self._store, Snapshot):
            return self
        if (old := store.superseded) and not self.gguf:
            store.fetch_small_files()
            if load_format != "dummy" and has_weights(old):
                self.weight_files(load_format)
        return replace(self, revision=store.commit)

    def local(self, load_format: str = "dummy") -> "ModelSource":
        """The same source by its path, downloaded if need be. "dummy" leaves the weights out."""
        if not isinstance(store := self._store, Snapshot):
            return self
        if self.gguf:
            return replace(self, name=str(self.gguf.path), revision=None)
        store.fetch_small_files()
        if load_format != "dummy":
            self.weight_files(load_format)
        if not store.folder.is_dir():
            raise FileNotFoundError(f"{self.name!r} has neither a config nor a tokenizer")
        return replace(self, name=str(store.folder), revision=None)

    @cached_property
    def gguf(self) -> "GGUFFile | None":
        """The model's GGUF file, joined with its other parts, if that is what `name` names."""
        if not (paths := self._gguf_parts()):
            return None
        from .gguf.reader import GGUFFile

        first, *others = map(GGUFFile.read, paths)
        return first.joined(others)

    def lists(self, filename: str) -> bool:
        """Whether the model is known to have the file. It downloads and parses nothing."""
        place, tag = self._place
        if tag or _is_gguf(Path(place).expanduser()):
            return False
        store = self._store
        with suppress(FileNotFoundError):  # whoever reads a file reports that
            return (store.folder / filename).is_file() or (
                isinstance(store, Snapshot) and filename in store.names()
            )
        return False

    def file(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has no such file."""
        if self.gguf or not self._store.has(filename):
            return None
        self._store.fetch([filename])
        return path if (path := self._store.folder / filename).is_file() else None

    def has_locally(self, filename: str) -> bool:
        """It asks no hub. A repository's small files all come with its config.json."""
        return not self.gguf and (self._store.folder / filename).is_file()

    def json(self, filename: str) -> dict[str, Any] | None:
        """A JSON file's object, or None. A GGUF file answers with what its metadata amounts to."""
        if self.gguf:
            from .gguf.config import model_config
            from .gguf.generation import generation_config

            makers = {"config.json": model_config, "generation_config.json": generation_config}
            return makers[filename](self.gguf) if filename in makers else None
        path = self.file(filename)
        if path is None:
            if filename == "config.json":
                self._refuse_other_formats("config.json")
            return None
        try:
            value = json.loads(path.read_bytes(), object_hook=_untag_float)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}); mend or replace it") from error
        if not isinstance(value, dict):
            raise ValueError(f"{path} must hold a JSON object, not {type(value).__name__}")
        return value

    def weight_files(self, load_format: str) -> list[Path]:
        """The files of the weights, downloaded if need be, of a model that is not in GGUF."""
        if self.gguf or load_format == "gguf":
            way_out = "leave load_format out" if self.gguf else _NAMING_GGUF
            raise ValueError(
                f"load_format={load_format!r} is not the format of {self.name!r}; {way_out}"
            )
        for filename in _WEIGHT_FILES[load_format]:
            if path := self.file(filename):
                return [path]
            if (index := self.json(f"{filename}.index.json")) is not None:
                return self._shards(f"{filename}.index.json", index)
        if load_format != "pt" and self.has_locally("quantize_config.json"):
            # AutoGPTQ names the file for its settings, and TheBloke's first ones for the model.
            found = [x for x in self._store.names() if re.fullmatch(r"[^/]*\.safetensors", x)]
            if len(found) == 1:
                return self._fetched(found)
        wanted = " or ".join(_WEIGHT_FILES[load_format])
        self._refuse_other_formats(wanted)
        raise FileNotFoundError(
            f"model {self.name!r} has no {wanted}, whole or sharded; download its weights, or "
            'pass load_format="dummy" for random ones'
        )

    @cached_property
    def _place(self) -> tuple[str, str]:
        """The path or the repository, and the tag that picks a GGUF model there, if any."""
        place, _, tag = self.name.rpartition(":")
        is_tagged = place and tag and not Path(self.name).expanduser().exists()
        return (place, tag) if is_tagged else (self.name, "")

    @cached_property
    def _store(self) -> "_Folder | Snapshot":
        place, tag = self._place
        path = Path(place).expanduser()
        if path.is_dir():
            return _Folder(path)
        if not tag and _is_gguf(path):
            if not path.exists():
                raise FileNotFoundError(f"there is no file {self.name!r}; {_NAMING_GGUF}")
            return _Folder(path.parent)
        if path.exists():
            raise ValueError(
                f"model {self.name!r} is a file; pass the folder that holds its config.json, "
                "or a GGUF file"
            )
        return Snapshot(place, self.revision, self.download_dir, self.token)

    def _shards(self, index_name: str, index: dict[str, Any]) -> list[Path]:
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ValueError(f"{index_name} of {self.name!r} has no weight_map; download it again")
        names = sorted(set(map(str, weight_map.values())))
        for name in names:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{index_name} names {name!r}, outside the model's folder")
            if not self._store.has(name):
                raise FileNotFoundError(
                    f"{name} is listed in {index_name} but missing from {self.name!r}; download it"
                )
        return self._fetched(names)

    def _gguf_parts(self) -> list[Path]:
        place, tag = self._place
        if tag:
            chosen = choice.choose(place, tag, choice.models_among(self._store.names()))
        elif _is_gguf(path := Path(place).expanduser()):
            chosen = path.name
        else:
            return []
        store, names = self._store, choice.part_names(chosen)
        if missing := next((name for name in names if not store.has(name)), None):
            raise FileNotFoundError(
                f"{store.folder / missing}, a part of {chosen}, is missing; download it"
            )
        return self._fetched(names)

    def _fetched(self, names: list[str]) -> list[Path]:
        self._store.fetch(names)
        return [self._store.folder / name for name in names]

    def _refuse_other_formats(self, wanted: str) -> None:
        """Say what the model has in place of the file that is wanted."""
        names = self._store.names() if self.commit else os.listdir(self._store.folder)
        if "params.json" in names and any(name.startswith("consolidated") for name in names):
            raise FileNotFoundError(
                f"{self.name!r} has no {wanted}, but Mistral's own files (params.json and "
                "consolidated weights), which Ferrule does not read; download its files in "
                "transformers' format, or name a repository that has those or GGUF"
            )
        if models := choice.models_among(names):
            way_out = _NAMING_GGUF if self.commit else "pass the path of one"
            raise FileNotFoundError(
                f"{self.name!r} has no {wanted}, but GGUF files ({choice.listing(models)}); "
                + way_out
            )


@dataclass(frozen=True)
class _Folder:
    """A local model, with the methods of a `Snapshot`."""

    folder: Path

    def names(self) -> Collection[str]:
        return list(files_in(self.folder))

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def fetch(self, filenames: Sequence[str]) -> None:
        """They are here already."""


def _untag_float(value: dict[str, Any]) -> Any:
    """Decode a float that JSON lacks, which transformers saves as {"__float__": "Infinity"}."""
    is_tagged = len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(value["__float__"]) if is_tagged else value


def _is_gguf(path: Path) -> bool:
    """A store such as Ollama's names a file by its hash."""
    if path.is_file() and path.suffix.lower() != ".gguf":
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return path.suffix.lower() == ".gguf" and not path.is_dir()
