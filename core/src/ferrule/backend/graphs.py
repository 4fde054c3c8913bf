"""One protocol for captured graphs, compiled recipes and traced programs."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from .sampling import SamplingStages
from .setup import Setup
from .shapes import Buckets, Shape
from .step import Program, StepFunction

_MANY_ROWS = 8  # with more, the sampler's passes over the vocabulary are worth a second program


class Graphs:
    """The default compiles nothing and runs each step at its own size.

    Attributes:
        skips_warm_up: Compile each bucket when a step first needs it, with one more upload and
            download.
        needs_first_run: A generator's warm-up runs each program, as some compilers work only then.
        can_branch: A program can skip the sampler's stages that no row needs. If not, see
            `light_sampling`.
        retains_logits: Programs also give "logits", on which the sampler can run again, uncompiled.
            With an overlap of 1, the model then runs while the host works out a grammar's masks.
            The logits are read before the next program runs, so they need not own their memory.
        samples_on_host: Programs end at the logits. The core downloads them, and the `Sampler` runs
            on the host.
    """

    skips_warm_up: bool = False
    needs_first_run: bool = True
    can_branch: bool = True
    retains_logits: bool = False
    samples_on_host: bool = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def buckets(self) -> Buckets:
        """The warm-up list. The core cuts any bucket above the token budget, and says so."""
        return Buckets(eager=True)

    def build_ahead(self, dummy_run: Callable[[Shape], None]) -> None:
        """A chance to build kernels side by side, before the profile meets them one by one.

        `dummy_run` runs an idle step of that shape, uncompiled, and ignores its results.
        """

    def eager_warm_up(self) -> list[Shape]:
        """Shapes to run once uncompiled, so that every kernel of an eager step is built."""
        return []

    def light_sampling(self, bucket: Shape) -> list[SamplingStages]:
        """Sets of stages, fewest first, that each get a program beside the one with them all.

        It is for programs that cannot branch, where a stage costs time though no row needs it.
        By default those get one for plain sampling, in each bucket of many decodes.
        """
        is_worth_it = bucket.max_query_len == 1 and bucket.num_seqs > _MANY_ROWS
        return [SamplingStages.NOISE] if is_worth_it and not self.can_branch else []

    def compile(self, step: StepFunction, bucket: Shape, example: Tensor) -> Program:
        """Prepare `step` for one bucket, the largest first. If this raises, the bucket is dropped.

        `step(example)` writes only to the spare block and row, and may run any number of times.
        The core starts to download a program's results before it runs the next program, so
        programs may share their output buffers. A compiler outside PyTorch takes `step.export()`.
        """
        return step

    def num_compilations(self) -> int:
        """Graphs and kernels built so far. It must not grow after warm-up."""
        return 0


class AheadOfTime(Graphs, ABC):
    """For a compiler whose programs are bytes, which `ferrule compile` can make with no chip.

    That command makes the backend and its parts, but allocates and runs nothing. It gives `lower`
    and `build` tensors with no data.

    Attributes:
        version: Of the backend and its compiler. Programs built by another are refused.
    """

    version: str
    _num_compilations = 0

    @abstractmethod
    def build(self, step: StepFunction) -> bytes:
        """Compile `step.export()`. Weights are inputs, so that one program serves any values."""

    @abstractmethod
    def load(self, code: bytes, step: StepFunction) -> Program:
        """Bind what `build` made, perhaps on another machine, to the `step.signature`'s buffers."""

    def compile(self, step: StepFunction, bucket: Shape, example: Tensor) -> Program:
        self._num_compilations += 1
        return self.load(self.build(step), step)

    def num_compilations(self) -> int:
        return self._num_compilations
