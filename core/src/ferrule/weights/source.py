"""Finding a model's files, in a folder or on the Hugging Face hub. Nothing here imports torch."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from .gguf import choice

if TYPE_CHECKING:
    from .gguf.reader import GGUFFile

logger = logging.getLogger(__name__)

_WEIGHT_FILES = {
    "auto": ("model.safetensors", "pytorch_model.bin"),
    "safetensors": ("model.safetensors",),
    "pt": ("pytorch_model.bin",),
    # Mistral's repositories hold the same weights twice, in their own format and in this one.
    "mistral": ("model.safetensors",),
}
LOAD_FORMATS = (*_WEIGHT_FILES, "gguf", "dummy")
_REACHING_THE_HUB = (
    "check the name, the revision and the network, and pass hf_token for a private or gated model"
)
_NAMING_GGUF = "pass a .gguf file, or a repository and a type as in 'owner/model:Q4_K_M'"


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A folder, a GGUF file, "owner/model" on the hub, or "owner/model:Q4_K_M" for its GGUF."""
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @cached_property
    def gguf(self) -> "GGUFFile | None":
        """The model's GGUF file, joined with its other parts, if that is what `name` names."""
        if not (paths := self._gguf_parts()):
            return None
        from .gguf.reader import GGUFFile

        first, *others = map(GGUFFile.read, paths)
        return first.joined(others)

    def file(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has no such file."""
        return None if self.gguf else self._find(filename)

    def json(self, filename: str) -> dict[str, Any] | None:
        """A GGUF file answers with what its metadata amounts to."""
        if self.gguf:
            from .gguf.config import model_config
            from .gguf.generation import generation_config

            makers = {"config.json": model_config, "generation_config.json": generation_config}
            return makers[filename](self.gguf) if filename in makers else None
        path = self.file(filename)
        if path is None:
            if filename == "config.json":
                self._refuse_if_only_gguf()
            return None
        try:
            value = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}); mend or replace it") from error
        if not isinstance(value, dict):
            raise ValueError(f"{path} must hold a JSON object, not {type(value).__name__}")
        return value

    def weight_files(self, load_format: str) -> list[Path]:
        """Of a model that is not in GGUF."""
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
        raise FileNotFoundError(
            f"model {self.name!r} has no {' or '.join(_WEIGHT_FILES[load_format])}, whole or "
            'sharded; download its weights, or pass load_format="dummy" for random ones'
        )

    def _find(self, filename: str) -> Path | None:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / filename if (folder / filename).is_file() else None
        if folder.exists():
            raise ValueError(
                f"model {self.name!r} is a file; pass the folder that holds its config.json, "
                "or a GGUF file"
            )
        return self._download(filename)

    def _shards(self, index_name: str, index: dict[str, Any]) -> list[Path]:
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ValueError(f"{index_name} of {self.name!r} has no weight_map; download it again")
        return self._listed_files(sorted(set(map(str, weight_map.values()))), index_name)

    def _listed_files(self, names: list[str], index_name: str) -> list[Path]:
        def shard(name: str) -> Path:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{index_name} names {name!r}, outside the model's folder")
            if path := self._find(name):
                return path
            raise FileNotFoundError(
                f"{name} is listed in {index_name} but missing from {self.name!r}; download it"
            )

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(shard, names))

    def _gguf_parts(self) -> list[Path]:
        path = Path(self.name).expanduser()
        if path.is_file():
            if not _is_gguf(path):
                return []
            parts = [path.with_name(name) for name in choice.part_names(path.name)]
            if missing := next((part for part in parts if not part.is_file()), None):
                raise FileNotFoundError(
                    f"{missing}, a part of {path.name}, is missing; download it"
                )
            return parts
        if path.exists():
            return []
        repository, _, tag = self.name.rpartition(":")
        if repository and tag:
            holder = replace(self, name=repository)
            chosen = choice.choose(repository, tag, holder._gguf_models())
            return holder._listed_files(choice.part_names(chosen), "the GGUF model")
        if path.suffix.lower() == ".gguf":
            raise FileNotFoundError(f"there is no file {self.name!r}; {_NAMING_GGUF}")
        return []

    def _gguf_models(self) -> list[str]:
        from huggingface_hub import HfApi, constants

        if (folder := Path(self.name).expanduser()).is_dir():
            return _gguf_models_in(folder)
        try:
            info = HfApi(token=self.token).model_info(
                self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except Exception as error:  # the HTTP library, and so its errors, vary with the version
            if cached := self._cached_gguf_models():
                return cached
            raise FileNotFoundError(
                f"{self.name!r} is not a folder, and its files could not be listed on the hub "
                f"({type(error).__name__}); {_REACHING_THE_HUB}"
            ) from error
        return choice.models_among(each.rfilename for each in info.siblings or ())

    def _cached_gguf_models(self) -> list[str]:
        from huggingface_hub import constants

        cache = Path(self.download_dir or constants.HF_HUB_CACHE).expanduser()
        folder = cache / "--".join(["models", *self.name.split("/")])
        commit = self.revision or "main"
        with suppress(OSError):  # no branch or tag has that name
            commit = (folder / "refs" / commit).read_text().strip()
        return _gguf_models_in(folder / "snapshots" / commit)

    def _refuse_if_only_gguf(self) -> None:
        folder = Path(self.name).expanduser()
        if models := choice.models_among(path.name for path in folder.glob("*.gguf")):
            raise FileNotFoundError(
                f"{self.name!r} has no config.json, but GGUF files ({choice.listing(models)}); "
                "pass the path of one"
            )

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = hf_hub_download(
                self.name,
                filename,
                revision=self.revision,
                cache_dir=self.download_dir,
                token=self.token,
            )
        except errors.HFValidationError as error:
            raise FileNotFoundError(
                f"model {self.name!r} is not a folder, nor a hub name like 'owner/model'"
            ) from error
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if isinstance(error, errors.EntryNotFoundError) and filename != "config.json":
                # Out of reach, an optional file that was never fetched looks like a missing one.
                if isinstance(error, errors.LocalEntryNotFoundError):
                    self._warn_if_unknown(filename)
                return None
            is_absent = isinstance(error, errors.RemoteEntryNotFoundError)
            raise FileNotFoundError(
                f"model {self.name!r} is not a folder, and its {filename} could not be fetched "
                f"from the hub ({type(error).__name__}); "
                + (f"for GGUF, {_NAMING_GGUF}" if is_absent else _REACHING_THE_HUB)
            ) from error
        return Path(path)

    def _warn_if_unknown(self, filename: str) -> None:
        """Weights are exempt: if none is found, that is an error anyway."""
        from huggingface_hub import try_to_load_from_cache

        is_known = try_to_load_from_cache(self.name, filename, self.download_dir, self.revision)
        is_weights = filename.startswith(_WEIGHT_FILES["auto"]) or filename.endswith(".gguf")
        if not is_known and not is_weights:
            logger.warning(
                "The hub is out of reach and %s of %r is not cached: going on as if it had none",
                filename,
                self.name,
            )


def _is_gguf(path: Path) -> bool:
    """A store such as Ollama's names a file by its hash."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _gguf_models_in(folder: Path) -> list[str]:
    return choice.models_among(str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
