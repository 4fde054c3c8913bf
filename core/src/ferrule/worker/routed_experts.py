"""`enable_return_routed_experts`: each step also tells which experts its tokens went to."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Backend, Collectives, SamplingStages, Setup, Shape
from ferrule.models.model import Model

from .inputs import StepInputs, Upload
from .processed_logprobs import ProcessedLogprobsRunner
from .protocol import DeferredSampling, PageCopies, RoutedExperts, RouteLayout, Step, StepResult
from .runner import Runner, Wait

_OUTPUT = "routed_experts"


def route_layout(model: Model, setup: Setup) -> RouteLayout | None:
    if (routing := model.routing) is None:
        return None
    reach = setup.limits.max_seq_blocks * setup.block_size
    windows = [spec.window or reach for spec in setup.cache_groups]
    if max(windows, default=0) < reach:
        raise ValueError(
            "enable_return_routed_experts needs a layer that attends to the whole context; pass "
            "disable_sliding_window=True, or leave it out"
        )
    dtype = np.min_scalar_type(routing.num_experts - 1).name
    return RouteLayout(len(routing.outputs), routing.num_active, dtype, windows.index(max(windows)))


class RoutedExpertsRunner(Runner):
    """The ids are one more output of each program, and have a download of their own."""

    def __init__(
        self, backend: Backend, setup: Setup, model: Model, collectives: Collectives | None = None
    ) -> None:
        super().__init__(backend, setup, model, collectives)
        layout = route_layout(model, setup)
        assert layout
        assert model.routing
        self._routing, self._route_layout = model.routing, layout
        self._routed_layers = [i for i, name in enumerate(model.routing.outputs) if name]
        self._route_transfers = backend.transfers(setup)
        self._copies: list[PageCopies] = []  # since the model's last step
        self._last_download: Callable[[], list[NDArray[Any]]]

    def execute(self, step: Step) -> Wait:
        if step.graph != "model":
            self._note_copies(step)
            return super().execute(step)
        return self._with_routes(super().execute(step), step)

    def defer(self, step: Step) -> DeferredSampling:
        sample = super().defer(step)
        return lambda biases: self._with_routes(sample(biases), step)

    def _launch(self, step: Step) -> tuple[dict[str, Tensor], Upload]:
        outputs, upload = super()._launch(step)
        self._last_download = self._route_transfers.download([outputs[_OUTPUT]])
        return outputs, upload

    def _results(
        self,
        bucket: Shape,
        inputs: StepInputs[Tensor],
        stages: SamplingStages,
        outputs: dict[str, Tensor],
    ) -> dict[str, Tensor]:
        shares = torch.stack([outputs.pop(name) for name in self._routing.outputs if name], dim=1)
        ids = shares.float().abs().topk(self._routing.num_active).indices.int()
        return super()._results(bucket, inputs, stages, outputs) | {_OUTPUT: ids}

    def _note_copies(self, step: Step) -> None:
        self._copies += (x for x in (*step.copies_before, *step.copies_beside) if not x.of_states)

    def _with_routes(self, wait: Wait, step: Step) -> Wait:
        download, layout = self._last_download, self._route_layout
        slots = step.layout.slots[layout.group]
        self._note_copies(step)
        copies, self._copies = self._copies, []

        def result() -> StepResult:
            ids = layout.zeros(len(slots))
            ids[:, self._routed_layers] = download()[0][: len(slots)]
            return wait()._replace(routed_experts=RoutedExperts(ids, slots, copies))

        return result


class RoutedExpertsAndLogprobsRunner(RoutedExpertsRunner, ProcessedLogprobsRunner):
    pass
