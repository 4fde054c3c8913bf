"""A pooling model on a backend, from start-up to close."""

import gc
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ferrule.backend import AheadOfTime, Backend, Buckets, Setup, Shape
from ferrule.backend.layout import Ints, idle_layout
from ferrule.models.config import ModelConfig
from ferrule.models.pooling.encoder import Encoder
from ferrule.models.pooling.family import Pooled
from ferrule.models.pooling.model import PoolingModel, load_pooling_model
from ferrule.models.pooling.reading import read_recipe
from ferrule.models.weight_loader import staging_device
from ferrule.weights.checkpoint import open_checkpoint

from .discovery import create_backend
from .pooling_programs import PoolingPrograms
from .program_file import ProgramFile
from .protocol import WorkerConfig, WorkerInfo
from .resolve import Resolved, model_choices, resolve
from .texts import Floats, Texts
from .units import dtype_name
from .worker import limit_threads

logger = logging.getLogger(__name__)


class PoolingRunner:
    def __init__(self, backend: Backend, setup: Setup, family: Pooled, model: PoolingModel) -> None:
        """It takes the model's graph apart."""
        self.setup, self._rope_switch, self._body = setup, model.rope_switch, family.body
        self._selects_last = family.selects == "last"
        # transformers' classifiers read the last token that is not padding.
        pad_id = family.config.get("pad_token_id") if family.recipe.has_classifier else None
        self._pad_id = pad_id if type(pad_id) is int else None
        self.programs = PoolingPrograms(backend, setup, model.graph)

    @torch.no_grad()
    def execute(self, texts: Texts) -> Callable[[], Floats]:
        starts, lens, num_tokens = texts.starts, texts.lens, len(texts.token_ids)
        places = np.arange(num_tokens, dtype=np.int32) - starts[:-1].repeat(lens)
        if isinstance(self._body, Encoder):
            places = self._body.position_rows(places, texts.token_ids, texts.type_ids)
        arrays = [texts.token_ids, places, self._pooled_from(texts), starts]
        if switch := self._rope_switch:
            arrays.append(places + np.where(lens > switch, switch, 0).astype(np.int32).repeat(lens))
        return self.programs.run(Shape(num_tokens, len(texts), int(lens.max()), 0, 0), *arrays)

    def dummy_run(self, shape: Shape) -> None:
        limits, block_size = self.setup.limits, self.setup.block_size
        shape = limits.shape(shape.num_tokens, max_query_len=self.max_len)
        starts = idle_layout(shape, block_size, 0).query_starts
        zeros = np.zeros(starts[-1], np.int32)
        self.execute(Texts(zeros, zeros, starts, zeros[: len(starts) - 1]))()

    @property
    def max_len(self) -> int:
        return min(
            self._body.max_positions, self.setup.limits.max_seq_blocks * self.setup.block_size
        )

    def _pooled_from(self, texts: Texts) -> Ints:
        firsts, lasts = texts.starts[:-1], texts.starts[1:] - 1
        if not self._selects_last:
            return np.minimum(firsts + texts.num_skipped, lasts)
        if self._pad_id is None:
            return lasts
        tokens = np.arange(len(texts.token_ids), dtype=np.int32) * (texts.token_ids != self._pad_id)
        return np.maximum(np.maximum.reduceat(tokens, firsts), firsts)


class PoolingWorker:
    def __init__(self, config: WorkerConfig) -> None:
        limit_threads(config.options.placement.num_local_workers)
        device, self._backend = create_backend(config.device, config.options)
        self._runner: PoolingRunner | None = None
        try:
            self.info = self._start(config, device)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # their locals hold the weights
            self.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise ValueError(
                    f"{config.source.name!r} does not fit on {device}; use a smaller model or "
                    "quantization, or lower max_model_len or max_num_batched_tokens"
                ) from error
            raise

    def pool(self, texts: Texts) -> Callable[[], Floats]:
        assert self._runner
        return self._runner.execute(texts)

    def num_late_compilations(self) -> int:
        assert self._runner
        return self._runner.programs.graphs.num_compilations() - self._num_compilations

    def close(self) -> None:
        self._runner = None
        gc.collect()
        self._backend.close()

    @torch.no_grad()
    def _start(self, config: WorkerConfig, device: str) -> WorkerInfo:
        backend = self._backend
        family, resolved = resolve_pooled(config, device, backend)
        recipe, (setup, max_model_len, max_num_seqs) = family.recipe, resolved
        file = ProgramFile(config, backend, device, resolved) if config.compiled_programs else None
        name, dtype = config.source.name, dtype_name(setup.dtype)
        logger.info("Loading %r on %s in %s, for the task %r", name, device, dtype, recipe.task)

        model = load_pooled(config, family, backend, setup)
        width = model.graph.outputs["pooled"].width
        if (recipe.dimensions or 0) > width:
            raise ValueError(f"dimensions={recipe.dimensions} exceeds the {width} of {name!r}")
        runner = self._runner = PoolingRunner(backend, setup, family, model)
        programs, graphs = runner.programs, runner.programs.graphs
        if file:
            assert isinstance(graphs, AheadOfTime)
            programs.make_program = partial(file.load, graphs)
        if programs.buckets.eager:
            graphs.build_ahead(runner.dummy_run)
            for shape in graphs.eager_warm_up():
                runner.dummy_run(shape)
        programs.compile_all(show_progress=config.show_progress)
        self._num_compilations = graphs.num_compilations()
        return WorkerInfo(
            device=device,
            dtype=dtype,
            vocab_size=setup.vocab_size,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_logprobs=0,
            block_size=setup.block_size,
            num_blocks=1,
            windows=(),
            limits=replace(setup.limits, max_num_tokens=_step_tokens(config, backend)),
            buckets=Buckets(eager=True),
            overlap=backend.overlap,
            pooling=replace(recipe, width=width),
        )


def resolve_pooled(config: WorkerConfig, device: str, backend: Backend) -> tuple[Pooled, Resolved]:
    assert config.pooling
    if "pooling" not in backend.features:
        raise ValueError(
            f"{config.source.name!r} is a pooling model, and the {device} backend does not "
            "support pooling; use another device"
        )
    choices = replace(model_choices(config), language_model_only=True)
    model = ModelConfig.load(config.source, config.hf_overrides, choices)
    family = Pooled(model, read_recipe(model, config.pooling))
    resolved = resolve(_settled(config, family, backend), family, device, backend)
    return family, resolved._replace(setup=replace(resolved.setup, cache_groups=()))


def load_pooled(
    config: WorkerConfig, family: Pooled, backend: Backend, setup: Setup
) -> PoolingModel:
    """The files are unmapped on return, before the backend packs its copy."""
    staging = staging_device(backend, setup)
    checkpoint = open_checkpoint(config.source, config.load_format, staging, family.scheme)
    return load_pooling_model(family, checkpoint, backend, setup, config.show_progress)


def _step_tokens(config: WorkerConfig, backend: Backend) -> int:
    return config.max_num_batched_tokens or backend.max_num_batched_tokens


def _settled(config: WorkerConfig, family: Pooled, backend: Backend) -> WorkerConfig:
    """With the model's own length and dtype, and room for its longest text in one step."""
    own_len = min(family.recipe.max_len or family.max_positions, family.max_positions)
    max_len, dtype, fields = config.max_model_len or own_len, config.dtype, family.config
    prefers_float16 = isinstance(family.body, Encoder) and family.body.prefers_float16
    is_bfloat16 = (fields.get("dtype") or fields.get("torch_dtype")) == "bfloat16"
    if dtype == "auto" and prefers_float16 and not is_bfloat16 and torch.float16 in backend.dtypes:
        dtype = "float16"
    num_tokens = max(_step_tokens(config, backend), max_len)
    return replace(config, dtype=dtype, max_model_len=max_len, max_num_batched_tokens=num_tokens)
