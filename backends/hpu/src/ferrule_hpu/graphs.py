"""Compiling a bucket's recipes, and in lazy mode capturing their launches as an HPU graph."""

import logging

from torch import Tensor

from ferrule.backend import Attention, Buckets, Graphs, Program, Setup, Shape, StepFunction

from .bridge import Bridge
from .buckets import Bucketing
from .settings import Settings

logger = logging.getLogger(__name__)


class Recipes(Graphs):
    """With `enforce_eager` steps are still padded, since even a single op compiles by shape."""

    can_branch = False

    def __init__(self, setup: Setup, settings: Settings, bridge: Bridge, graph_bytes: int) -> None:
        super().__init__(setup)
        self.skips_warm_up = settings.skip_warmup
        self._settings, self._bridge = settings, bridge
        self._spare_bytes = graph_bytes
        self._spare_prompt_bytes = int(graph_bytes * settings.graph_prompt_ratio)
        self._known_fallbacks = bridge.host_fallbacks()

    def buckets(self) -> Buckets:
        setup = self.setup
        block_bytes = max(map(Attention(setup).bytes_per_block, setup.cache_groups), default=1)
        bucketing = Bucketing(self._settings, setup.limits, setup.block_size, block_bytes)
        return Buckets(bucketing.shapes())

    def compile(self, step: StepFunction, bucket: Shape, example: Tensor) -> Program:
        step(example)  # a failure inside a capture would leave the capture open
        self._bridge.wait()
        if new := self._bridge.host_fallbacks() - self._known_fallbacks:
            logger.warning("These ops ran on the host, which is slow: %s", ", ".join(sorted(new)))
            self._known_fallbacks |= new
        if not self._bridge.is_lazy or self.setup.options.enforce_eager:
            return step
        return self._capture(step, bucket, example)

    def num_compilations(self) -> int:
        return self._bridge.num_compilations()

    def _capture(self, step: Program, bucket: Shape, example: Tensor) -> Program:
        """A bucket whose graph does not fit still has its recipes: only its launches are slower."""
        is_prompt = bucket.max_query_len > 1
        room = min(self._spare_bytes, self._spare_prompt_bytes) if is_prompt else self._spare_bytes
        # Cards that share layers differ in their room, and must all run a step's sums as often.
        is_shared = self.setup.options.placement.tensor_size > 1
        if room > 0 or (is_shared and self._settings.graph_reserved_mem):
            before, _ = self._bridge.memory()
            graph = self._bridge.graphed(step)
            graph(example)
            taken = self._bridge.memory()[0] - before
            if taken <= room:
                self._spare_bytes -= taken
                self._spare_prompt_bytes -= taken * is_prompt
                return graph
        setting = "graph_reserved_mem" + " or graph_prompt_ratio" * is_prompt
        logger.info("No room for the HPU graph of %s; raise %s", bucket, setting)
        return step
