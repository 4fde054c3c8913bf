"""Running one step: pad it to its bucket, upload it in one piece, and launch its program."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import (
    Backend,
    Batch,
    Buffers,
    Collectives,
    Handles,
    Program,
    Samples,
    SamplingStages,
    Setup,
    Shape,
    StepFunction,
    Transfers,
    padded,
)
from ferrule.backend.buffers import HOST
from ferrule.backend.layout import SPARE_SLOT, Ints, idle_layout, own_state_slots, state_table
from ferrule.backend.step import describe_setup
from ferrule.models.model import Model

from .acceptance import Acceptor, place_cases, replay_cases
from .drafting import SideGraphs, SideTransfers, drafter_graph, unsampled
from .host_cache import HostCopier, HostSize
from .images import ImageAngles, Images, horizons
from .inputs import InputLayout, StepInputs, Upload, layout_of, unpack
from .pages import Pages
from .protocol import MIN_SLOTS, Bias, DeferredSampling, GraphName, LogprobArrays, Step, StepResult
from .sampling_rows import ALL_STAGES, GUESS_STAGES, SamplingRows, as_sampling
from .split_sampler import LOCAL_STAGES, Sample, SplitSampler
from .state_overlay import StateOverlay
from .threads import on_one_thread
from .windows import repeat_first_seen

Wait = Callable[[], StepResult]

_NONE = np.empty(0, np.int32)
_NO_STAGES = SamplingStages(0)
_DRAFTERS = ("drafter", "drafter_cache")


class Runner:
    def __init__(
        self, backend: Backend, setup: Setup, model: Model, collectives: Collectives | None = None
    ) -> None:
        self.setup, self.model, self._backend_class = setup, model, type(backend)
        self.attention = backend.attention(setup)
        self._pages = Pages(self.attention, model.caches)
        self.graphs = backend.graphs(setup)
        self.compile: Callable[[StepFunction, Shape, Tensor], Program] = self.graphs.compile
        self._transfers = self._sampler_transfers = backend.transfers(setup)
        self._collectives, self._place = collectives, setup.options.placement
        if self.graphs.samples_on_host:
            if self._place.world_size > 1:
                raise ValueError("a backend that samples on the host runs on one rank")
            on_host = replace(setup, buffers=Buffers(HOST))
            self._sampler, self._sampler_transfers = backend.sampler(on_host), Transfers(on_host)
        else:
            self._sampler = backend.sampler(setup)
        self._sample = self._over_ranks(self._sampler.sample)
        self._sampling_rows = SamplingRows(self._sampler)

        # Images' rows or what the stage before hands over, and what this stage hands on.
        ends = model.graph.inputs | model.graph.outputs
        self._rows = {
            name: setup.buffers.zeros((setup.limits.max_num_tokens, ends[name].width), setup.dtype)
            for name in ("embeddings", "hidden")
            if name in ends
        }
        encoder = model.image_encoder
        self.images = Images(encoder, setup, self._rows["embeddings"]) if encoder else None
        self._image_angles = ImageAngles(model.mrope, setup) if model.mrope else None
        self._sees_ahead = any(spec.sees_ahead for spec in setup.cache_groups)
        self._caches: list[Tensor] = []
        self._overlay: StateOverlay | None = None
        self.host_copier: HostCopier | None = None
        self._side_graphs: SideGraphs | None = None
        if model.side_graphs:
            self._side_graphs = SideGraphs(setup, model, backend.draft_ops(setup))
        self._side_transfers = SideTransfers(partial(backend.transfers, setup))
        self._unplanned = () if self.attention.plans_every_graph else ("draft_head", "replay")
        self.acceptor: Acceptor | None = None
        # Routed experts are filed by their slots, which the host would not know.
        can_overlap = "overlapped_drafts" in backend.features and not model.routing
        if can_overlap and self._side_graphs and "drafter" in model.side_graphs:
            hidden = self._side_graphs.state["hidden_states"]
            self.acceptor = Acceptor(self._side_graphs.ops, self._sampler, hidden)
        self.drops_trials = self.acceptor is not None and "dropped_states" in backend.features
        # Each program's variants, fewest stages first.
        self._programs: dict[tuple[GraphName, Shape], dict[SamplingStages, Program]] = {}
        self.postponed: set[Shape] = set()
        """Buckets to compile on first use."""

    @property
    def bytes_per_block(self) -> int:
        """Of one block for each group."""
        return len(self.setup.cache_groups) * sum(self.block_bytes)

    @property
    def block_bytes(self) -> list[int]:
        """The bytes of one block in each storage of the caches."""
        return self._pages.block_bytes

    @property
    def bytes_per_state_slot(self) -> int:
        return sum(self.slot_bytes)

    @property
    def slot_bytes(self) -> list[int]:
        """The bytes of one slot in each recurrent state."""
        return [torch.float32.itemsize * math.prod(shape) for shape in self.model.state_shapes]

    def allocate_host_pages(self, size: HostSize) -> None:
        self.host_copier = HostCopier(self._transfers, self.block_bytes, self.slot_bytes, size)

    def build_ahead(self) -> None:
        def dummy_run(shape: Shape) -> None:
            if not self._caches:
                self.allocate_cache(0)
            self.dummy_run(shape)

        self.graphs.build_ahead(dummy_run)

    def allocate_cache(
        self, num_blocks: int, num_state_slots: int = 0, blocks_per_slot: int = 0
    ) -> None:
        """The sizes are as in `WorkerInfo`."""
        assert not self._programs, "programs hold the addresses of the cache"
        size = num_blocks * len(self.setup.cache_groups) + 1
        self._caches = self._pages.allocate(size + (1 + MIN_SLOTS) * blocks_per_slot)
        if blocks_per_slot:
            self._overlay = StateOverlay(self._caches, self.block_bytes)
            self._caches += self._overlay.states(self.model.state_shapes, blocks_per_slot)
            return
        self._caches += [
            self.setup.buffers.zeros((num_state_slots + 1, *shape), torch.float32)
            for shape in self.model.state_shapes
        ]

    @torch.no_grad()
    def execute(self, step: Step) -> Wait:
        if step.handover:
            assert self._overlay
            if self.host_copier:
                self.host_copier.begin_step(step, self._caches)
            self._overlay.hand_over(step.handover)
            return lambda: StepResult(_NONE, None)
        if step.graph == "accept":
            assert self.acceptor
            self.acceptor.accept(step, self._side_transfers.take())
            step = replace(step, graph="replay")
        if step.graph == "replay":
            self._begin(step)
            if "replay" in self.model.side_graphs:  # or the rank has no recurrent layer
                self._call(step.graph, step, self._upload(step, self._side_transfers.take()))
            return lambda: StepResult(_NONE, None)
        if step.graph == "model":
            transfers, (outputs, upload) = self._transfers, self._launch(step)
        else:
            self._begin(step)
            upload = self._upload(step, transfers := self._side_transfers.take())
            outputs = self._call(step.graph, step, upload)
        if self.graphs.samples_on_host:
            with on_one_thread(when=step.layout.bucket.num_seqs == 1):
                wait = self._sample_from(outputs["logits"], step)
        elif self.acceptor and step.graph == "draft_head":
            wait = self.acceptor.note_guess(step, transfers)
        else:
            wait = _download(transfers, [outputs[name] for name in Samples._fields], upload.stages)
        self._run_drafter(step, upload if self.acceptor else None)
        return wait

    @torch.no_grad()
    def defer(self, step: Step) -> DeferredSampling:
        """The program samples for nobody, and the sampler runs again once the biases are known."""
        outputs, _ = self._launch(unsampled(step))

        @torch.no_grad()
        def sample(biases: list[Bias]) -> Wait:
            self._sampling_rows.set_biases(biases)
            wait = self._sample_from(outputs["logits"], step)
            self._run_drafter(step)
            return wait

        return sample

    @torch.no_grad()
    def dummy_run(self, bucket: Shape, *, compile: bool = False) -> None:
        """Run a step of this size, with every sampling stage, that touches no sequence's state."""
        for step, variants in self._dummy_steps(bucket):
            key = step.graph, step.layout.bucket
            if not compile:
                self._dummy_launch(step, variants[0], compile=False)
            elif step.graph == "model" or key not in self._programs:
                whole, *light = ((x, self._dummy_launch(step, x, compile=True)) for x in variants)
                self._programs[key] = dict([*light, whole])

    def step_functions(self, bucket: Shape) -> list[StepFunction]:
        """What `dummy_run` would compile."""
        return [
            self._compilable(step, self._pack(step)[0], stages)
            for step, variants in self._dummy_steps(bucket)
            for stages in variants
        ]

    def batch_of(self, step: Step) -> Batch:
        """What the model's graph gets in that step, for running the graph alone."""
        inputs, _ = self._pack(step)
        packed = self._transfers.upload(inputs.flat())
        return self._batch(step.layout.bucket, unpack(layout_of(inputs), packed))

    @torch.no_grad()
    def dummy_admission(self) -> None:
        self._sampling_rows.dummy_writes()
        if self.acceptor:
            self.acceptor.warm_up(self._transfers)
        if self.model.adapters:
            self.model.adapters.write(0, True, [])  # it clears a slot, which no adapter has yet

    @torch.no_grad()
    def dummy_exchange(self, bucket: Shape) -> None:
        """All stages call it together."""
        self._receive(bucket)
        self._send(bucket)

    def _dummy_steps(self, bucket: Shape) -> Iterator[tuple[Step, list[SamplingStages]]]:
        """One for each graph that the bucket needs, with its variants, the fullest first."""
        yield self._idle_step("model", bucket), [ALL_STAGES, *self._light_sampling(bucket)]
        for graph, shape in self._side_graphs.following(bucket) if self._side_graphs else ():
            yield (
                self._idle_step(graph, shape),
                [GUESS_STAGES if graph == "draft_head" else _NO_STAGES],
            )

    def _dummy_launch(self, step: Step, stages: SamplingStages, *, compile: bool) -> Program:
        inputs, _ = self._pack(step)
        program = self._eager(step.graph, step, inputs, stages)
        packed = self._transfers.upload(inputs.flat())
        if compile:
            function = self._compilable(step, inputs, stages)
            program = self.compile(function, step.layout.bucket, packed)
            if not self.graphs.needs_first_run:
                return program
        outputs = program(packed)
        names = ["logits"] if self.graphs.samples_on_host else Samples._fields
        if compile or not isinstance(self.setup.buffers, Handles):  # or they are only shapes
            names = names if step.graph == "model" else list(outputs)[:1]
            self._transfers.download([outputs[name] for name in names])()
        return program

    def _light_sampling(self, bucket: Shape) -> list[SamplingStages]:
        light = [] if self.graphs.samples_on_host else self.graphs.light_sampling(bucket)
        if self._place.tensor_size > 1 and LOCAL_STAGES not in light:
            return sorted([LOCAL_STAGES, *light], key=len)
        return light

    def _over_ranks(self, sample: Sample) -> Sample:
        if not self._collectives or self._place.tensor_size == 1:
            return sample
        return SplitSampler(self._sampler, self._collectives, self.model.vocabulary, sample).sample

    def _launch(self, step: Step) -> tuple[dict[str, Tensor], Upload]:
        self._side_transfers.rewind()
        self._begin(step)
        for admission in step.admissions:
            self._sampling_rows.admit(admission)
        for write in step.adapter_writes:
            assert self.model.adapters
            self.model.adapters.write(*write)
        self._sampling_rows.set_biases(step.biases)
        if self.images:
            self.images.fill(step.images)
        if self._image_angles and step.images:
            self._image_angles.write(step)
        self._receive(step.layout.bucket)
        outputs = self._call(step.graph, step, upload := self._upload(step, self._transfers))
        self._send(step.layout.bucket)
        return outputs, upload

    def _upload(self, step: Step, transfers: Transfers) -> Upload:
        inputs, stages = self._pack(step)
        if not (step.lags and self.acceptor):
            return Upload(inputs, stages, transfers.upload(inputs.flat()))
        cases = list(self._sampling_rows.key_cases(step, inputs.sampling, stages))
        if step.graph == "replay":
            cases += replay_cases(step, inputs)
        elif inputs.plan:
            cases += place_cases(step, inputs, self.attention)
        return Upload(inputs, stages, self.acceptor.upload(transfers, inputs.flat(), step, cases))

    def _call(self, graph: GraphName, step: Step, upload: Upload) -> dict[str, Tensor]:
        inputs, stages, packed = upload
        if inputs.plan and graph in self._unplanned:  # it is for the drafter that follows
            packed = packed[: -sum(array.size for array in inputs.plan.values())]
            inputs = inputs._replace(plan={})
        for offered, program in self._programs.get((graph, step.layout.bucket), {}).items():
            if stages in offered:
                return program(packed)
        return self._eager(graph, step, inputs, stages)(packed)

    def _run_drafter(self, step: Step, upload: Upload | None = None) -> None:
        """After the samples' download has begun, so that the host does not wait for it.

        The step's own upload serves, if the device still has it.
        """
        if step.next_token_ids is None:
            return
        graph = drafter_graph(step)
        if not upload:
            step = replace(unsampled(step), graph=graph)
            upload = self._upload(step, self._side_transfers.take())
        self._call(graph, step, upload._replace(stages=_NO_STAGES))

    def _begin(self, step: Step) -> None:
        if self.host_copier:
            self.host_copier.begin_step(step, self._caches)
        if (bucket := step.layout.bucket) in self.postponed:
            self.dummy_run(bucket, compile=True)
            self.postponed.remove(bucket)

    def _sample_from(self, logits: Tensor, step: Step) -> Wait:
        if self.graphs.samples_on_host:
            logits = torch.from_numpy(*self._transfers.download([logits])())
        transfers, (fields, stages) = self._sampler_transfers, self._sampling_rows.gather(step)
        if step.lags and self.acceptor:
            cases = list(self._sampling_rows.key_cases(step, fields, stages))
            packed = self.acceptor.upload(transfers, [fields], step, cases)
        else:
            packed = transfers.upload([fields])
        sampling = as_sampling(packed.view(fields.shape), stages, transfers)
        return _download(transfers, self._sample(logits, sampling), stages)

    def _receive(self, bucket: Shape) -> None:
        if self._collectives and self._place.stage:
            self._collectives.receive(self._rows["embeddings"], bucket.num_tokens)

    def _send(self, bucket: Shape) -> None:
        if self._collectives and "hidden" in self._rows:
            self._collectives.send(self._rows["hidden"], bucket.num_tokens)

    def _pack(self, step: Step) -> tuple[StepInputs[Ints], SamplingStages]:
        layout, groups, token_ids = step.layout, self.setup.cache_groups, step.token_ids
        num_tokens, wanted = layout.bucket.num_tokens, self.model.graph.inputs
        kept_rows = source_rows = next_ids = None
        if self._side_graphs:
            kept_rows, source_rows, next_ids = self._side_graphs.indices(step)
        if self.graphs.samples_on_host:
            token_ids = self._sampler.resolve(torch.from_numpy(token_ids)).numpy()
            if next_ids is not None:
                next_ids = self._sampler.resolve(torch.from_numpy(next_ids)).numpy()
        sampling, stages = self._sampling_rows.gather(step)
        rotary_rows = is_embedded = adapter_slots = states = None
        if "rotary_rows" in wanted:
            rows = layout.positions if step.rotary_rows is None else step.rotary_rows
            if self._image_angles and step.images:
                rows = self._image_angles.rotary_rows(step)
            rotary_rows = padded(rows, num_tokens)
        if "is_embedded" in wanted:
            is_embedded = np.zeros(num_tokens, np.int32)
            for span in step.images:
                is_embedded[span.tokens] = 1
            stand_in = self.model.image_token_id
            if step.images and stand_in is not None and step.graph == "model":
                token_ids = np.where(is_embedded[: len(token_ids)], stand_in, token_ids)
        if "adapter_slots" in wanted:
            slots = token_ids[:0] if step.adapter_slots is None else step.adapter_slots
            adapter_slots = padded(slots, num_tokens, fill=-1)
        if "state_table" in wanted:
            assert step.state_slots is not None
            states = state_table(layout, step.state_slots)
        if any(spec.window for spec in groups):
            layout = repeat_first_seen(layout, groups, step.lags.most if step.lags else 0)
        is_shared = self.acceptor and step.next_token_ids is not None
        has_plan = is_shared or step.graph not in self._unplanned
        inputs = StepInputs(
            padded(token_ids, num_tokens),
            padded(layout.positions, num_tokens),
            padded(step.logit_indices, layout.bucket.num_seqs),
            sampling,
            rotary_rows,
            is_embedded,
            adapter_slots,
            states,
            padded(horizons(step), num_tokens) if self._sees_ahead else None,
            kept_rows,
            source_rows,
            next_ids,
            self.attention.plan(layout) if has_plan else {},
        )
        return inputs, stages

    def _eager(
        self, graph: GraphName, step: Step, inputs: StepInputs[Ints], stages: SamplingStages
    ) -> Program:
        return partial(self._run, graph, step.layout.bucket, layout_of(inputs), stages)

    def _compilable(
        self, step: Step, inputs: StepInputs[Ints], stages: SamplingStages
    ) -> StepFunction:
        graph, bucket = self.model.graph, step.layout.bucket
        state = dict(zip(graph.state, self._caches, strict=True)) | self._rows
        if self._side_graphs:
            state |= self._side_graphs.state
        if not self.graphs.samples_on_host:
            state |= {f"sampler.{name}": buffer for name, buffer in self._sampler.state.items()}
        ending = stages, self.graphs.samples_on_host, self.graphs.retains_logits
        facts = self._backend_class, self.model.key, step.graph, bucket, layout_of(inputs), ending
        return StepFunction(
            function=self._eager(step.graph, step, inputs, stages),
            upload_size=sum(array.size for array in inputs.flat()),
            weights=graph.weights,
            state=state,
            describe=lambda: f"{describe_setup(self.setup)}\n{facts}",
        )

    def _batch(self, bucket: Shape, inputs: StepInputs[Tensor]) -> Batch:
        token_ids, embeddings = inputs.token_ids, self._rows.get("embeddings")
        return Batch(
            bucket=bucket,
            token_ids=token_ids
            if self.graphs.samples_on_host
            else self._sampler.resolve(token_ids),
            positions=inputs.positions,
            logit_indices=inputs.logit_indices,
            rotary_rows=inputs.rotary_rows,
            is_embedded=inputs.is_embedded,
            adapter_slots=inputs.adapter_slots,
            state_table=inputs.state_table,
            horizons=inputs.horizons,
            embeddings=None if embeddings is None else embeddings[: bucket.num_tokens],
            plan=inputs.plan,
            caches=self._caches,
            attention=self.attention,
        )

    def _run(
        self,
        graph: GraphName,
        bucket: Shape,
        layout: InputLayout,
        stages: SamplingStages,
        packed: Tensor,
    ) -> dict[str, Tensor]:
        inputs = unpack(layout, packed)
        if graph in _DRAFTERS:
            assert inputs.next_token_ids is not None
            inputs = inputs._replace(token_ids=inputs.next_token_ids)
        batch = self._batch(bucket, inputs)
        if self._side_graphs and graph != "model":
            logits = self._side_graphs.run(graph, batch, inputs)
            if logits is None:
                return {"token_ids": inputs.logit_indices + 1}  # nobody reads them
            if self.graphs.samples_on_host:
                return {"logits": logits.float()}
            sampling = as_sampling(inputs.sampling, stages, self._transfers)
            return self._sampler.sample(logits, sampling)._asdict()
        if self._side_graphs:
            outputs = self._side_graphs.model_graph(bucket)(batch)
            self._side_graphs.keep(outputs, inputs)
        else:
            outputs = self.model.graph(batch)
        return self._results(bucket, inputs, stages, outputs)

    def _results(
        self,
        bucket: Shape,
        inputs: StepInputs[Tensor],
        stages: SamplingStages,
        outputs: dict[str, Tensor],
    ) -> dict[str, Tensor]:
        if self.graphs.samples_on_host:
            return {"logits": outputs["logits"].float()}
        sampling = as_sampling(inputs.sampling, stages, self._transfers)
        if "hidden" in outputs:
            self._rows["hidden"][: bucket.num_tokens].copy_(outputs["hidden"])
            return dict.fromkeys(Samples._fields, sampling.rows)  # nobody reads them
        samples = self._sample(outputs["logits"], sampling)._asdict()
        return samples | outputs if self.graphs.retains_logits else samples

    def _idle_step(self, graph: GraphName, bucket: Shape) -> Step:
        layout = idle_layout(bucket, self.setup.block_size, len(self.setup.cache_groups))
        return Step(
            graph=graph,
            layout=layout,
            token_ids=np.zeros_like(layout.positions),
            logit_indices=_NONE,
            num_logprobs=_NONE,
            sample_rows=_NONE,
            targets=_NONE,
            state_slots=own_state_slots(layout, SPARE_SLOT),
            source_rows=None if graph == "model" else _NONE,
        )


def _download(transfers: Transfers, samples: Sequence[Tensor], stages: SamplingStages) -> Wait:
    if SamplingStages.LOGPROBS not in stages:
        wait = transfers.download(samples[:1])
        return lambda: StepResult(wait()[0], None)
    wait = transfers.download(samples)

    def result() -> StepResult:
        token_ids, *logprobs = wait()
        return StepResult(token_ids, LogprobArrays(*logprobs))

    return result
