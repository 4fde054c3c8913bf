"""Replacing one rank's weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

from torch import Tensor

from ferrule.backend import WEIGHT_FORMATS, Backend, Buffers, Collectives, Rotary, Setup
from ferrule.backend.buffers import HOST, NO_DATA, Handles
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family
from ferrule.models.model import Model, load_model
from ferrule.models.rewriting import BufferLoader, Run, Source, WritePlanner
from ferrule.models.unloaded import Angles
from ferrule.models.weight_loader import staging_device
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import Checkpoint, open_checkpoint, stamp_of
from ferrule.weights.convert import Converter
from ferrule.weights.stored import Matrix
from ferrule.weights.update import WeightUpdate

from .protocol import WorkerConfig
from .resolve import model_choices
from .stowage import Stowage

Writes = dict[Run, Source]


class WeightUpdater:
    """It holds nothing and does nothing until the first update.

    It writes to the model's own buffers. With `Backend.rebuilds_cheaply` it writes to a plain copy
    of them instead, from which `rebuild` makes the model again.

    Attributes:
        lost: The runs that hold no valid weights: they were discarded, or a write was cut off.
        provisional: Those written by an update of several calls that has not ended, or None.
        stowage: The model's own buffers, while they are away from the device.
    """

    def __init__(
        self,
        config: WorkerConfig,
        model_config: ModelConfig,
        model: Model,
        setup: Setup,
        collectives: Collectives | None,
    ) -> None:
        self._config, self._model_config = config, model_config.replace()
        self._model_config.choices = model_choices(config)
        self._setup, self._collectives = setup, collectives
        self._places, self._stamp, self._adapters = model.places, model.stamp, model.adapters
        self._structure = _structure(model)
        self._copies: dict[int, Tensor] = {}
        self._is_as_loaded = True
        self.stowage = Stowage()
        self._planned_rotaries: dict[Angles, Rotary] = {}
        self._all_runs: frozenset[Run] = frozenset()
        self.lost: set[Run] = set()
        self.provisional: set[Run] | None = None

    def check(self, backend: Backend, tensors: Mapping[str, Tensor]) -> None:
        """As `plan`, for names and shapes alone."""
        self._sources(backend, WeightUpdate(tensors))

    def plan(self, backend: Backend, tensors: Mapping[str, Tensor]) -> Writes:
        """What to write for these tensors. It raises `ValueError` if any does not fit."""
        sources = self._sources(backend, WeightUpdate(tensors))
        writes = {run: source for run, source in sources.items() if source.values is not None}
        left_out = sources.keys() - writes.keys()
        lacks_copy = backend.rebuilds_cheaply and self._is_as_loaded
        drafter = self._family.drafter
        drafters = {x for x in left_out if drafter and sources[x].name.startswith(drafter.prefix)}
        if lacks_copy and left_out - drafters:
            return self._sources(backend, self._reopen()) | writes
        if wanted := drafters if lacks_copy else drafters & self.lost:  # a trainer seldom has them
            saved = self._sources(backend, self._saved_drafter())
            return {run: saved[run] for run in wanted} | writes
        return writes

    def write(self, backend: Backend, writes: Writes) -> None:
        self.stowage.restore()
        self.lost |= writes.keys()
        self._is_as_loaded = False
        self._setup.buffers.rewrite(self._rows(backend, writes))
        if self.provisional is not None:
            self.provisional |= writes.keys()
        self.lost -= writes.keys()

    def abandon(self) -> None:
        """What an unended update has written must come again."""
        self.lost |= self.provisional or set()
        self.provisional = None

    def all_runs(self, backend: Backend) -> frozenset[Run]:
        """It raises if the model cannot be updated."""
        self._all_runs = self._all_runs or frozenset(self._sources(backend, WeightUpdate({})))
        return self._all_runs

    def discard(self, backend: Backend) -> None:
        """Count all weights as lost, and free the copy."""
        self.lost = set(self.all_runs(backend))
        self._is_as_loaded = False
        self._copies.clear()

    def stow(self, *, keeps_weights: bool) -> None:
        """Free the model's own buffers. What no update would write again is always kept."""
        unkept = set() if keeps_weights else {run.place for run in self.lost}
        for index, place in enumerate(self._places):
            if (buffer := place.buffer()) is not None:
                for tensor in self._setup.buffers.tensors_of(buffer):
                    self.stowage.put(tensor, keeps_values=index not in unkept)

    def rebuild(self, backend: Backend) -> Model:
        """The lowered model, on the copy's weights."""
        loader = partial(BufferLoader, self._copies, self._places, {})
        model = load_model(
            self._family,
            WeightUpdate({}),
            backend,
            self._setup,
            self._collectives,
            loader=loader,
            adapters=self._adapters and self._adapters.rewound(),
        )
        return model.lowered(backend, self._setup)

    @cached_property
    def _family(self) -> Family:
        family, source = find_family(self._model_config), self._config.source
        if source.gguf or family.scheme:
            raise ValueError(
                f"the weights of {source.name!r} cannot be updated, as its checkpoint is "
                "quantised; start from the unquantised one, with quantization= if you like"
            )
        if family.takes_images and isinstance(self._setup.buffers, Handles):
            raise ValueError(
                "this backend cannot update a model with an image encoder; pass "
                "language_model_only=True, or use another device"
            )
        return family

    def _sources(self, backend: Backend, checkpoint: Checkpoint) -> Writes:
        def check() -> None:
            if isinstance(checkpoint, WeightUpdate) and not checkpoint.was_read:
                raise ValueError(
                    f"the weights of {self._config.source.name!r} cannot be updated, as "
                    "transformers reads them itself; start a new engine"
                )

        sources: Writes = {}
        loader = partial(WritePlanner, sources, check, self._places, self._planned_rotaries)
        setup = replace(self._setup, buffers=Buffers(NO_DATA))
        model = load_model(
            self._family, checkpoint, backend, setup, self._collectives, loader=loader
        )
        if _structure(model) != self._structure:
            raise ValueError(
                "no weight was changed: these names make another graph than the loaded model's; "
                "name the tensors as its checkpoint does"
            )
        return sources

    def _reopen(self) -> Checkpoint:
        source, load_format = self._config.source, self._config.load_format
        checkpoint = open_checkpoint(source, load_format, HOST)
        if stamp_of(checkpoint) != self._stamp:
            raise ValueError(
                f"no weight was changed: the first update takes what it leaves out from "
                f"{source.name!r}, whose files have changed since the start; pass all weights"
            )
        return checkpoint

    def _saved_drafter(self) -> Checkpoint:
        """Its files may have changed since the start, as it has no say in any answer."""
        drafter, load_format = self._family.drafter, self._config.load_format
        assert drafter
        if load_format == "dummy":
            return self._reopen()
        if not (tensors := drafter.saved_tensors(load_format)):
            raise ValueError(
                f"no weight was changed: the drafter's tensors ({drafter.prefix}*) are no longer "
                f"in the files of {self._config.source.name!r}; pass them with the update"
            )
        return WeightUpdate(tensors)

    def _rows(self, backend: Backend, writes: Writes) -> Iterator[tuple[Tensor, int, Tensor]]:
        """They are converted on the device where a fresh engine would do it."""
        staging = replace(self._setup, buffers=Buffers(staging_device(backend, self._setup)))
        converter = Converter(staging, backend.weight_formats)
        for (place, start), (_, values, format, scales) in writes.items():
            if isinstance(values, Matrix) and format in WEIGHT_FORMATS:
                values = converter.stack([values], format).data  # some rows at a time
            elif isinstance(values, Matrix):
                weight = converter.convert(values.weight, format)
                if scales is not None and weight.scales is not None:
                    yield self._buffer(backend, scales), start, weight.scales
                values = weight.data
            assert values is not None
            yield self._buffer(backend, place), start, values

    def _buffer(self, backend: Backend, place: int) -> Tensor:
        own, shape, dtype = self._places[place]
        if backend.rebuilds_cheaply:
            if place not in self._copies:
                self._copies[place] = self._setup.buffers.zeros(shape, dtype)
            return self._copies[place]
        if (buffer := own()) is None:
            raise RuntimeError(f"{type(backend).__name__} has let go of a weight's buffer")
        return buffer


def _structure(model: Model) -> object:
    """The graph's key, without the names."""
    return cast(tuple[object, ...], model.key)[0]
