"""The file that `ferrule compile` writes: a zip of a manifest, and of programs by their keys."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from torch import Tensor

import ferrule
from ferrule.backend import AheadOfTime, Backend, Program, Setup, Shape, StepFunction
from ferrule.backend.step import setup_facts

from .protocol import WorkerConfig
from .resolve import Resolved
from .units import dtype_name

_MANIFEST = "manifest.json"


class UnusablePrograms(ValueError):
    """It ends the start, where any other failure of a bucket only drops that bucket."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The keys decide whether a program fits. This says why not, and before any weight loads.

    Attributes:
        cache_arguments: What `num_blocks` came from, which a start need not repeat.
    """

    model: str
    settings: dict[str, Any]
    cache_arguments: dict[str, int | None]
    num_blocks: int
    num_state_slots: int


def compiler_of(backend: Backend, device: str, setup: Setup) -> AheadOfTime:
    if (num_ranks := setup.options.placement.world_size) > 1:
        raise ValueError(f"a file of programs is for one rank, not {num_ranks}; use replicas")
    if not isinstance(graphs := backend.graphs(setup), AheadOfTime):
        raise ValueError(
            f"the {device} backend does not keep its programs in files; start it without one, or "
            "name a device that does"
        )
    return graphs


def settings_of(device: str, compiler: AheadOfTime, resolved: Resolved) -> dict[str, Any]:
    setup = resolved.setup
    settings = {
        "ferrule_version": ferrule.__version__,
        "device": device,
        "backend_version": compiler.version,
        "dtype": dtype_name(setup.dtype),
        "max_model_len": resolved.max_model_len,
        "max_num_seqs": resolved.max_num_seqs,
        "max_num_batched_tokens": setup.limits.max_num_tokens,
        "max_logprobs": setup.max_logprobs,
        "block_size": setup.block_size,
        **setup_facts(setup)["options"],
    }
    return json.loads(json.dumps(settings, default=repr))


def cache_arguments(config: WorkerConfig) -> dict[str, int | None]:
    return {
        "num_gpu_blocks_override": config.num_blocks,
        "kv_cache_memory_bytes": config.kv_cache_bytes,
    }


def write_programs(path: Path, manifest: Manifest, programs: Iterable[tuple[str, bytes]]) -> None:
    """The file appears whole, or not at all."""
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        with ZipFile(draft := Path(folder, path.name), "w", ZIP_DEFLATED) as archive:
            archive.writestr(_MANIFEST, json.dumps(asdict(manifest), indent=2))
            for key, code in programs:
                archive.writestr(key, code)
        draft.replace(path)


class ProgramFile:
    """A file that was compiled with this engine's settings."""

    def __init__(
        self, config: WorkerConfig, backend: Backend, device: str, resolved: Resolved
    ) -> None:
        assert config.compiled_programs
        self._path, self._model = Path(config.compiled_programs).expanduser(), config.source.name
        settings = settings_of(device, compiler_of(backend, device, resolved.setup), resolved)
        try:
            fields = json.loads(self._read(_MANIFEST))
            self._compare(fields["settings"], settings)  # first, as later versions may differ
            self.manifest = Manifest(**fields)
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise self._refusal("is not a file of programs") from error
        if any((given := cache_arguments(config)).values()):
            self._compare(self.manifest.cache_arguments, given)

    def load(self, compiler: AheadOfTime, step: StepFunction, bucket: Shape, _: Tensor) -> Program:
        try:
            code = self._read(step.key)
        except KeyError:
            raise self._refusal(
                f"was compiled for the model {self.manifest.model!r}, and has no program for the "
                f"layers of {self._model!r} in a bucket of {bucket}"
            ) from None
        return compiler.load(code, step)

    def _read(self, name: str) -> bytes:
        try:
            with ZipFile(self._path) as archive:
                return archive.read(name)
        except (OSError, EOFError, BadZipFile, zlib.error) as error:
            raise self._refusal(f"cannot be read ({error})") from error

    def _compare(self, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
        for name, value in ours.items():
            if theirs.get(name) != value:
                raise self._refusal(
                    f"was compiled with {name}={theirs.get(name)!r}, and this engine has {value!r}"
                )

    def _refusal(self, fault: str) -> UnusablePrograms:
        return UnusablePrograms(
            f"compiled_programs={str(self._path)!r} {fault}; run `ferrule compile` with this "
            "engine's model and arguments, or leave it out"
        )
