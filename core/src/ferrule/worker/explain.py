"""What one rank's lowered graph is, and what its steps cost, for `ferrule explain`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch

from ferrule.backend import Attention, Graph
from ferrule.models.config import ModelConfig
from ferrule.models.family import Family

from .costs import StepSize
from .planning import Planner, planned_family
from .profile import Limits, Profiler
from .protocol import WorkerConfig

_USUAL_CONTEXT_LEN = 512


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """A rank's graph. The last four fields are those of a profile.

    Attributes:
        knows_kernels: If not, the graph is as it was before the backend lowered it.
        weight_bytes: As loaded, before the backend repacks any.
        seconds: In `decode` and in `prefill`: of each node, or with `is_one_program` of all.
    """

    device: str
    graph: Graph
    knows_kernels: bool
    attention: Attention
    weight_bytes: int
    decode: StepSize
    prefill: StepSize
    seconds: dict[StepSize, list[float]] = field(default_factory=dict)
    limits: Limits | None = None
    has_random_weights: bool = False
    is_one_program: bool = False


def explain(
    config: WorkerConfig,
    model: ModelConfig,
    memory_bytes: int,
    num_seqs: int,
    context_len: int | None,
    *,
    profiles: bool,
) -> Iterator[Explanation]:
    """One for the first rank of each stage, given the sizes in `config`'s placement."""
    family, sizes = planned_family(config, model, memory_bytes), config.options.placement
    for stage in range(sizes.num_stages):
        placed = config.placed(replace(sizes, stage=stage))
        planned = _planned(placed, family, memory_bytes, num_seqs, context_len)
        yield _profiled(placed, family, planned) if profiles else planned


@torch.no_grad()
def _planned(
    config: WorkerConfig, family: Family, memory_bytes: int, num_seqs: int, context_len: int | None
) -> Explanation:
    with closing(Planner(config, family, memory_bytes)) as planner:
        setup, model = planner.setup, planner.load()
        if num_seqs > planner.max_num_seqs:
            raise ValueError(
                f"a batch of {num_seqs} exceeds max_num_seqs={planner.max_num_seqs}; "
                "lower --batch-size, or raise --max-num-seqs"
            )
        context_len = context_len or min(_USUAL_CONTEXT_LEN, planner.max_model_len)
        if context_len > planner.max_model_len:
            raise ValueError(
                f"a context of {context_len} exceeds max_model_len={planner.max_model_len}; "
                "lower --context-len, or raise --max-model-len"
            )
        prompt_len = min(context_len, setup.limits.max_num_tokens)
        return Explanation(
            device=planner.name,
            weight_bytes=sum(buffer.nbytes for buffer in model.graph.weights.values()),
            graph=model.lowered(planner, setup).graph,
            knows_kernels=planner.knows_kernels,
            attention=planner.attention(setup),
            decode=StepSize(num_seqs, 1, context_len),
            prefill=StepSize(1, prompt_len, prompt_len),
        )


@torch.no_grad()
def _profiled(config: WorkerConfig, family: Family, planned: Explanation) -> Explanation:
    source = family.config.choices.source
    if not (source and source.has_local_weights):
        config = replace(config, load_format="dummy")
    with closing(Profiler(replace(config, device=planned.device), family)) as profiler:
        runner = profiler.load(planned.weight_bytes, planned.decode)
        seconds = {step: profiler.seconds(step) for step in (planned.decode, planned.prefill)}
        return replace(
            planned,
            graph=runner.model.graph,
            knows_kernels=True,
            attention=runner.attention,
            seconds=seconds,
            limits=profiler.limits(seconds),
            has_random_weights=config.load_format == "dummy",
            is_one_program=profiler.times_programs,
        )
