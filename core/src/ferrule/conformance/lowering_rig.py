"""Loads a small family as the engine does, and runs a few prompts through it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Backend, Graph, Layout, Setup
from ferrule.models import Loader, Traced
from ferrule.models.model import load_model

from .graph_rig import Chunk, Context, GraphRig
from .seeded_checkpoint import SeededCheckpoint, exact, seeded
from .small_families import CACHE, VOCAB_SIZE, WIDTH, SmallFamily
from .target import part_setup

Forward = Callable[[Loader, Traced], Traced]

_LENGTHS = (3, 7, 2, 6, 4, 5, 1)


class LoweringRig(GraphRig[Context]):
    """`change` may alter the loaded graph's ops before the backend meets them."""

    def __init__(
        self,
        backend: Backend,
        forward: Forward,
        *,
        formats: Sequence[str] = ("dense",),
        dtype: str | None = None,
        change: Callable[[Graph], None] = lambda _: None,
    ) -> None:
        setup = part_setup(backend, dtype=dtype, cache_groups=(CACHE,), vocab_size=VOCAB_SIZE)
        model = load_model(SmallFamily(forward), SeededCheckpoint(formats), backend, setup)
        change(model.graph)
        self.listing = str(model.graph)
        slots = {name: x for name, x in model.graph.weights.items() if ".lora_" in name}
        super().__init__(backend, setup, model.graph, model.caches, num_blocks=8)
        _fill_slots(setup, slots)
        self._logits: list[Tensor] = []

    def logits(self) -> Tensor:
        """[num_prompts, width] float32 on the host."""
        prompts = [Context(num_tokens=n, blocks=self._take_blocks(n)) for n in _LENGTHS]
        self.step(list(zip(prompts, _LENGTHS, strict=True)))
        return torch.stack(self._logits)

    def _run(self, chunks: Sequence[Chunk[Context]], layout: Layout, verify: bool) -> None:
        # A token's inputs follow from its prompt's length and its position, however steps are cut.
        lengths = np.repeat([len(c) for c, _ in chunks], layout.query_lens).astype(np.int32)
        ids = (37 * lengths + 11 * layout.positions) % VOCAB_SIZE
        optional = {
            "rotary_rows": 100 + 5 * layout.positions,
            "is_embedded": np.minimum(ids % 3, 1),
            "adapter_slots": lengths % (self.setup.options.num_adapter_slots + 1) - 1,
        }
        wanted, images = self._graph.inputs, None
        if "embeddings" in wanted:
            images = exact(torch.randn(VOCAB_SIZE, WIDTH, generator=seeded("images"))[ids])
        arrays = {name: array for name, array in optional.items() if name in wanted}
        logits = self._output(layout, images, token_ids=ids, **arrays)
        for (context, count), row in zip(chunks, logits, strict=False):
            if context.num_computed + count == len(context):
                self._logits.append(row)


def _fill_slots(setup: Setup, buffers: Mapping[str, Tensor]) -> None:
    for name, buffer in buffers.items():
        num_rows, width = buffer.shape[:-1].numel(), buffer.shape[-1]
        values = torch.randn(num_rows, width, generator=seeded(name))
        rows = np.arange(num_rows, dtype=np.int32)
        setup.buffers.write(buffer, rows, exact(0.6 * values / width**0.5).to(buffer.dtype))
