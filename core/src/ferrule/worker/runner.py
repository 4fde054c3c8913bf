"""Running one step: pad it to its bucket, upload it in one piece, and launch its program."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import (
    Backend,
    Batch,
    Collectives,
    Program,
    Sampler,
    Samples,
    SamplingStages,
    Setup,
    Shape,
    padded,
)
from ferrule.backend.layout import Ints, chunk_layout
from ferrule.models.model import Model

from .images import Images
from .protocol import Bias, LogprobArrays, Release, Step, StepResult
from .sampling_rows import ALL_STAGES, SamplingRows, as_sampling
from .split_sampler import LOCAL_STAGES, SplitSampler
from .windows import repeat_first_seen


class Runner:
    def __init__(
        self, backend: Backend, setup: Setup, model: Model, collectives: Collectives | None = None
    ) -> None:
        self.setup = setup
        self.attention = backend.attention(setup)
        self.graphs = backend.graphs(setup)
        self._sampler = backend.sampler(setup)
        self._transfers = backend.transfers(setup)
        self._model, self._collectives = model, collectives
        self._place = place = setup.options.placement
        self._drawer: Sampler | SplitSampler = self._sampler
        if collectives and place.tensor_size > 1:
            self._drawer = SplitSampler(self._sampler, collectives, model.vocabulary)
        encoder = model.image_encoder
        self.images = Images(encoder, setup, model.hidden_size) if encoder else None
        self._embeddings: Tensor | None = None  # images' rows, or what passes between stages
        if self.images or place.num_stages > 1:
            shape = (setup.limits.max_num_tokens, model.hidden_size)
            self._embeddings = self._sampler.zeros(shape, setup.dtype)
        self._sampling_rows = SamplingRows(self._sampler)
        self._caches: list[Tensor] = []
        self._programs: dict[Shape, Program] = {}
        self._light_programs: dict[Shape, dict[SamplingStages, Program]] = {}
        self._lent: dict[int, Tensor] = {}  # where a compiled program leaves its logits, by its id
        self._logits: list[Tensor] = []  # those that `_run` has just made
        self.postponed: set[Shape] = set()
        """Buckets to compile on first use."""

    @property
    def bytes_per_block(self) -> int:
        """Of one block for each group."""
        group_bytes = sum(map(self.attention.bytes_per_block, self._model.caches))
        return len(self.setup.cache_groups) * group_bytes

    def build_ahead(self) -> None:
        def rehearse(shape: Shape) -> None:
            if not self._caches:
                self.allocate_cache(0)
            self.rehearse(shape)

        self.graphs.build_ahead(rehearse)

    def allocate_cache(self, num_blocks: int) -> None:
        assert not self._programs, "programs hold the addresses of the cache"
        size = num_blocks * len(self.setup.cache_groups) + 1
        self._caches = [self.attention.allocate(spec, size) for spec in self._model.caches]

    @torch.no_grad()
    def execute(self, step: Step) -> Callable[[], StepResult]:
        samples, stages, _ = self._launch(step)
        return self._download(samples, stages)

    @torch.no_grad()
    def hold(self, step: Step) -> Release:
        """The program draws for nobody, and the sampler runs again once the biases are known."""
        none = np.empty(0, np.int32)
        _, _, logits = self._launch(replace(step, draw_rows=none, targets=none, num_logprobs=none))
        assert logits is not None

        @torch.no_grad()
        def release(biases: list[Bias]) -> Callable[[], StepResult]:
            self._sampling_rows.set_biases(biases)
            fields, stages = self._sampling_rows.gather(step)
            uploaded = self._transfers.upload([fields]).view(fields.shape)
            sampling = as_sampling(uploaded, stages, self._transfers)
            return self._download(self._drawer.sample(logits, sampling), stages)

        return release

    def _launch(self, step: Step) -> tuple[Samples, SamplingStages, Tensor | None]:
        """Also gives the logits, if they are lent."""
        for admission in step.admissions:
            self._sampling_rows.admit(admission)
        for write in step.adapter_writes:
            assert self._model.adapters
            self._model.adapters.write(*write)
        self._sampling_rows.set_biases(step.biases)
        bucket = step.layout.bucket
        if bucket in self.postponed:
            self.rehearse(bucket, compile=True)
            self.postponed.remove(bucket)
        arrays, stages = self._pack(step)
        program = self._compiled(bucket, stages) or self._program(bucket, arrays, stages)
        if self.images:
            self.images.fill(self._embedded(bucket), step.images)
        self._receive(bucket)
        self._logits.clear()
        samples = program(self._transfers.upload(list(arrays.values())))
        self._send(bucket)
        return samples, stages, self._logits.pop() if self._logits else self._lent.get(id(program))

    def _download(self, samples: Samples, stages: SamplingStages) -> Callable[[], StepResult]:
        if SamplingStages.LOGPROBS not in stages:
            wait = self._transfers.download(samples[:1])
            return lambda: StepResult(wait()[0], None)
        wait = self._transfers.download(samples)

        def result() -> StepResult:
            token_ids, *logprobs = wait()
            return StepResult(token_ids, LogprobArrays(*logprobs))

        return result

    @torch.no_grad()
    def rehearse(self, bucket: Shape, *, compile: bool = False) -> None:
        """Run a step of this size, with every sampling stage, that touches no sequence's state."""
        arrays, _ = self._pack(self._idle_step(bucket))

        def run(stages: SamplingStages) -> Program:
            program = self._program(bucket, arrays, stages)
            packed = self._transfers.upload(list(arrays.values()))
            if compile:
                program = self.graphs.compile(program, bucket, packed)
                if self._logits:
                    self._lent[id(program)] = self.graphs.lend(self._logits.pop())
            self._transfers.download(program(packed))()
            self._logits.clear()
            return program

        program = run(ALL_STAGES)
        if compile:
            light = self.graphs.light_sampling(bucket)
            if self._drawer is not self._sampler and LOCAL_STAGES not in light:
                light = sorted([LOCAL_STAGES, *light], key=len)
            self._light_programs[bucket] = {stages: run(stages) for stages in light}
            self._programs[bucket] = program

    @torch.no_grad()
    def rehearse_admission(self) -> None:
        self._sampling_rows.rehearse()

    @torch.no_grad()
    def rehearse_handover(self, bucket: Shape) -> None:
        """All stages call it together."""
        self._receive(bucket)
        self._send(bucket)

    def _receive(self, bucket: Shape) -> None:
        if self._collectives and self._place.stage:
            self._collectives.receive(self._embedded(bucket))

    def _send(self, bucket: Shape) -> None:
        if self._collectives and not self._is_last_stage:
            self._collectives.send(self._embedded(bucket))

    @property
    def _is_last_stage(self) -> bool:
        return self._place.stage == self._place.num_stages - 1

    def _embedded(self, bucket: Shape) -> Tensor:
        assert self._embeddings is not None
        return self._embeddings[: bucket.num_tokens]

    def _pack(self, step: Step) -> tuple[dict[str, Ints], SamplingStages]:
        """The core's arrays have dotted names, which keeps them apart from the plan's."""
        bucket = step.layout.bucket
        sampling, stages = self._sampling_rows.gather(step)
        arrays = {
            ".token_ids": padded(step.token_ids, bucket.num_tokens),
            ".positions": padded(step.layout.positions, bucket.num_tokens),
            ".logit_indices": padded(step.logit_indices, bucket.num_seqs),
            ".sampling": sampling,
        }
        if self._model.rope_switch:
            rows = step.layout.positions if step.rotary_rows is None else step.rotary_rows
            arrays[".rotary_rows"] = padded(rows, bucket.num_tokens)
        if self.images:
            arrays[".is_embedded"] = np.zeros(bucket.num_tokens, np.int32)
            for span in step.images:
                arrays[".is_embedded"][span.tokens] = 1
        if self._model.adapters:
            slots = step.token_ids[:0] if step.adapter_slots is None else step.adapter_slots
            arrays[".adapter_slots"] = padded(slots, bucket.num_tokens, fill=-1)
        layout, groups = step.layout, self.setup.cache_groups
        if any(spec.window for spec in groups):
            layout = repeat_first_seen(layout, groups)
        return arrays | self.attention.plan(layout), stages

    def _compiled(self, bucket: Shape, stages: SamplingStages) -> Program | None:
        for offered, program in self._light_programs.get(bucket, {}).items():
            if stages in offered:
                return program
        return self._programs.get(bucket)

    def _program(self, bucket: Shape, arrays: dict[str, Ints], stages: SamplingStages) -> Program:
        shapes = {name: array.shape for name, array in arrays.items()}
        return partial(self._run, bucket, shapes, stages)

    def _run(
        self,
        bucket: Shape,
        shapes: dict[str, tuple[int, ...]],
        stages: SamplingStages,
        packed: Tensor,
    ) -> Samples:
        *ends, _ = accumulate(map(math.prod, shapes.values()))
        parts = packed.tensor_split(ends)  # slices: XLA aborts if a part of `split` is an index
        tensors = {
            name: part if len(shape) == 1 else part.view(shape)
            for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }
        sampling = as_sampling(tensors.pop(".sampling"), stages, self._transfers)
        batch = Batch(
            bucket=bucket,
            token_ids=self._sampler.resolve(tensors.pop(".token_ids")),
            positions=tensors.pop(".positions"),
            logit_indices=tensors.pop(".logit_indices"),
            rotary_rows=tensors.pop(".rotary_rows", None),
            is_embedded=tensors.pop(".is_embedded", None),
            adapter_slots=tensors.pop(".adapter_slots", None),
            embeddings=None if self._embeddings is None else self._embedded(bucket),
            plan=tensors,
            caches=self._caches,
            attention=self.attention,
        )
        output = self._model.decoder(batch)
        if self.graphs.lends_logits:
            self._logits = [output]
        if self._is_last_stage:
            return self._drawer.sample(output, sampling)
        self._embedded(bucket).copy_(output)
        return Samples(*[sampling.rows] * len(Samples._fields))  # nobody reads them

    def _idle_step(self, bucket: Shape) -> Step:
        """As many sequences and tokens as fit, with no past, all in the spare block."""
        num_seqs, block_size = min(bucket.num_seqs, bucket.num_tokens), self.setup.block_size
        num_seqs = min(num_seqs, bucket.num_blocks)
        max_blocks = min(bucket.max_seq_blocks, bucket.num_blocks // num_seqs)
        longest = min(bucket.max_query_len, max_blocks * block_size)
        extra = bucket.num_tokens - num_seqs - (longest - 1) * np.arange(num_seqs, dtype=np.int32)
        query_lens = 1 + extra.clip(0, longest - 1)
        num_groups, none = len(self.setup.cache_groups), np.empty(0, np.int32)
        tables = np.zeros((num_groups, num_seqs, bucket.max_seq_blocks), np.int32)
        layout = chunk_layout(bucket, block_size, 0 * query_lens, query_lens, tables)
        return Step(
            layout=layout,
            token_ids=np.zeros_like(layout.positions),
            logit_indices=none,
            num_logprobs=none,
            draw_rows=none,
            targets=none,
        )
