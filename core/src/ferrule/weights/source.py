"""Finding a model's files, in a folder or on the Hugging Face hub. Nothing here imports torch."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

logger = logging.getLogger(__name__)

_WEIGHT_FILES = {
    "auto": ("model.safetensors", "pytorch_model.bin"),
    "safetensors": ("model.safetensors",),
    "pt": ("pytorch_model.bin",),
}
LOAD_FORMATS = (*_WEIGHT_FILES, "dummy")


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A folder, or a hub repository such as "HuggingFaceTB/SmolLM2-135M-Instruct"."""
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    def file(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has no such file."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / filename if (folder / filename).is_file() else None
        if folder.exists():
            raise ValueError(
                f"model {self.name!r} is a file; pass the folder that holds its config.json"
            )
        return self._download(filename)

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.file(filename)
        if path is None:
            return None
        try:
            value = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}); mend or replace it") from error
        if not isinstance(value, dict):
            raise ValueError(f"{path} must hold a JSON object, not {type(value).__name__}")
        return value

    def weight_files(self, load_format: str) -> list[Path]:
        for filename in _WEIGHT_FILES[load_format]:
            if path := self.file(filename):
                return [path]
            if (index := self.json(f"{filename}.index.json")) is not None:
                return self._shards(f"{filename}.index.json", index)
        raise FileNotFoundError(
            f"model {self.name!r} has no {' or '.join(_WEIGHT_FILES[load_format])}, whole or "
            'sharded; download its weights, or pass load_format="dummy" for random ones'
        )

    def _shards(self, index_name: str, index: dict[str, Any]) -> list[Path]:
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ValueError(f"{index_name} of {self.name!r} has no weight_map; download it again")

        def shard(name: str) -> Path:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{index_name} names {name!r}, outside the model's folder")
            if path := self.file(name):
                return path
            raise FileNotFoundError(
                f"{name} is listed in {index_name} but missing from {self.name!r}; download it"
            )

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(shard, sorted(set(map(str, weight_map.values())))))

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
            raise FileNotFoundError(
                f"model {self.name!r} is not a folder, and its {filename} could not be fetched "
                f"from the hub ({type(error).__name__}); check the name, the revision and the "
                "network, and pass hf_token for a private or gated model"
            ) from error
        return Path(path)

    def _warn_if_unknown(self, filename: str) -> None:
        """Weights are exempt: if none is found, that is an error anyway."""
        from huggingface_hub import try_to_load_from_cache

        is_known = try_to_load_from_cache(self.name, filename, self.download_dir, self.revision)
        if not is_known and not filename.startswith(_WEIGHT_FILES["auto"]):
            logger.warning(
                "The hub is out of reach and %s of %r is not cached: going on as if it had none",
                filename,
                self.name,
            )
