"""A backend: what a device can do, and the parts that do it."""

import torch
from torch import nn

from .attention import Attention
from .buffers import Buffers
from .collectives import Collectives
from .draft_ops import DraftOps
from .graphs import Graphs
from .memory import Memory
from .sampling import Sampler
from .setup import Options, Setup
from .shapes import DraftCost
from .transfers import Transfers


class Backend:
    """Subclass it, set `device`, and replace the parts that the chip does better.

    The core refuses by name, before it loads any weight, whatever is not declared here.

    Attributes:
        device: Where PyTorch keeps the chip's tensors. A backend with `Handles` has none.
        dtypes: The first is what `dtype="auto"` makes of a float32 checkpoint.
        weight_formats: Of "dense", "fp8" and `WEIGHT_FORMATS`. The core rounds any other to "q8_0"
            if that is listed, and else dequantises it.
        features: Of "sliding_window", "soft_cap", "deterministic", "fp8_cache", "images",
            "parallel", "expert_parallel", "lora", "host_cache", "recurrent", "weight_updates",
            "sleep", "pooling", "processed_logprobs", "attention_sinks", "chunked_attention",
            "latent_attention" and "bidirectional_images". The default `Attention` can do the last
            four. "overlapped_drafts" lets the core run small ops eagerly on an upload: see
            `DraftOps` and `Attention.position_cells`. With "dropped_states" too, several
            sequences of a step may name the spare slot to write, and nobody reads those states.
        block_sizes: The first is the default.
        option_names: The keys that `Options.backend_options` may have.
        max_num_batched_tokens, max_num_seqs: Defaults for the engine arguments of these names.
        overlap: How many steps the host schedules ahead of the one that it waits for.
        draft_cost: With one, a lone sequence gets drafts by default. They must then need no bucket
            or compilation of their own.
        draft_head_format: One of `weight_formats` in which a few rows multiply much sooner than in
            "dense". With one, a drafter's large head is rounded: the tallest to it, others to
            "q8_0".
        loads_on_host: Join and cast weights in the host's memory, where the device would compile
            each copy.
        pads_pooling: A pooling model's steps are padded to buckets and compiled, as they always are
            with `Handles`.
        selects_rows_early: Drop the tokens whose logits are not wanted inside the last layer, as
            soon as its keys and values are stored. That saves work, but makes the last layer's
            region unlike the others.
        rebuilds_cheaply: Nothing is compiled, so the model and the parts can be made again at will.
            An update then lowers the model anew. The core keeps those weights in buffers from
            `Buffers.zeros`, whose contents `lower` must leave as they are.
    """

    device: torch.device

    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
    weight_formats: frozenset[str] = frozenset({"dense"})
    features: frozenset[str] = frozenset({"sliding_window", "soft_cap"})
    block_sizes: tuple[int, ...] = (16, 8, 32, 64, 128)
    option_names: frozenset[str] = frozenset()

    max_num_batched_tokens: int = 2048
    max_num_seqs: int = 256
    overlap: int = 0
    draft_cost: DraftCost | None = None
    draft_head_format: str | None = None
    loads_on_host: bool = False
    pads_pooling: bool = False
    selects_rows_early: bool = False
    rebuilds_cheaply: bool = False

    def __init__(self, options: Options) -> None:
        self.options = options

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        """A faster module with the same `forward`, or `module` itself.

        The core offers the `Graph`. If that comes back unchanged it offers each layer, as a
        `Region`, and then each op that is left. What nobody takes runs its reference. A replacement
        owns what it was given, and may take it apart to free memory.
        """
        return module

    def buffers(self) -> Buffers:
        """Asked for first: every other part finds it in `Setup.buffers`."""
        return Buffers(self.device)

    def attention(self, setup: Setup) -> Attention:
        return Attention(setup)

    def graphs(self, setup: Setup) -> Graphs:
        return Graphs(setup)

    def memory(self, setup: Setup) -> Memory:
        return Memory(setup)

    def sampler(self, setup: Setup) -> Sampler:
        return Sampler(setup)

    def transfers(self, setup: Setup) -> Transfers:
        return Transfers(setup)

    def draft_ops(self, setup: Setup) -> DraftOps:
        """Asked for only by a worker that drafts."""
        return DraftOps()

    def collectives(self, setup: Setup) -> Collectives:
        """Asked for only when the model spans several ranks, and before it loads."""
        return Collectives(setup)

    def release_memory(self) -> None:
        """With the feature "sleep": let others have what the core has freed.

        It has dropped every part and program, and taken the memory from under the weights. On
        waking it makes and warms up new parts for the same lowered model, at other addresses.
        """

    def close(self) -> None:
        """Give memory and threads back. The core has dropped the model and every part by now."""
