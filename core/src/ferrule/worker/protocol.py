"""All that passes between the engine and a worker: plain data, with no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints, Layout
from ferrule.backend.setup import Options, Placement
from ferrule.backend.shapes import Buckets, DraftCost, Shape, StepLimits
from ferrule.models.config import Drafting
from ferrule.models.pooling.recipe import PoolingChoices, Recipe
from ferrule.models.tiling import Tiling
from ferrule.weights.adapter import ExpertSizes, Piece
from ferrule.weights.source import ModelSource

LAUNCHED = "env://"
"""The rendezvous of ranks that the user's own launcher has started."""

ExpertIds = NDArray[np.uint8]
"""[num_tokens, num_layers, num_active], or in uint16 for more than 256 experts."""

GraphName = Literal[
    "model", "replay", "drafter", "drafter_cache", "draft_head", "accept", "handover"
]
"""What a step runs.

"replay" is the model's recurrent ops alone, on inputs that the device has kept. "draft_head"
samples a guess from the drafter's kept hidden state. The worker itself runs "drafter" after either
that or the model, on the step's `next_token_ids`, or "drafter_cache" if no guess will follow.
"accept" counts the right guesses of the drafts that were verified in `source_rows`, and given
`state_slots` replays that many tokens of each.
"handover" runs no graph, and has only `copies_before` and a `Handover`.
"""

MIN_SLOTS = 2
"""Of recurrent state: a sequence's own, and a snapshot to read or to write."""
SLOTS_PER_SEQ = 3
"""That a sequence has a use for: its own, and snapshots of its prompt and of its output."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """What the user asked for, checked for type and range. None leaves the choice to us."""

    source: ModelSource
    device: str = "auto"
    options: Options = field(default_factory=Options)
    dtype: str = "auto"
    """"auto", "bfloat16", "float16" or "float32"."""
    pooling: PoolingChoices | None = None
    """None for a text generator."""
    load_format: str = "auto"
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    max_model_len: int | None = None
    fits_len_to_cache: bool = False
    """Lowers `max_model_len` to what the cache holds."""
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_chunked_prefill: bool = True
    max_logprobs: int = 20
    """-1 allows the whole vocabulary."""
    block_size: int | None = None
    num_blocks: int | None = None
    kv_cache_bytes: int | None = None
    host_cache_bytes: int = 0
    """For the blocks and states that leave the device, over all ranks."""
    max_cache_tokens: int | None = None
    """Bounds a cache that is sized by the free memory."""
    compiled_programs: str | None = None
    show_progress: bool = True
    trust_remote_code: bool = False
    model_impl: str = "auto"
    disable_sliding_window: bool = False
    language_model_only: bool = False
    drafting: Drafting | None = None
    must_sleep: bool = False
    """Refuses, at the start, a backend that cannot."""
    extension: str | None = None
    """The name of a class whose methods the worker gains."""
    replica: int = 0
    """Which of the engine's replicas the worker belongs to."""
    rendezvous: str | None = None
    """Where the ranks meet, as torch.distributed's `init_method`, if there are several."""

    def placed(self, placement: Placement) -> "WorkerConfig":
        return replace(self, options=replace(self.options, placement=placement))


class RouteLayout(NamedTuple):
    """How routed experts are reported. `group` is a cache group that keeps every token."""

    num_layers: int
    num_active: int
    dtype: str
    group: int

    def zeros(self, *leading: int) -> ExpertIds:
        return np.zeros((*leading, self.num_layers, self.num_active), self.dtype)


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """What a started worker can do."""

    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    """Sequences that run at once, each in a row of its own."""
    max_logprobs: int
    block_size: int
    num_blocks: int
    """For each cache group. All share one pool, numbered from 1: block 0 is the spare.

    With `blocks_per_slot`, there are so many beside the fewest slots.
    """
    windows: tuple[int | None, ...]
    """One for each cache group."""
    limits: StepLimits
    buckets: Buckets
    overlap: int
    num_stages: int = 1
    """Of a pipeline. With several, the first never learns a token but from the engine."""
    rope_switch: int | None = None
    """A longer sequence rotates all its heads by other angles, and so has another cache."""
    has_mrope: bool = False
    """Whether images move the rotary positions of what follows them, as `Image.grid` tells."""
    pooling: Recipe | None = None
    """For a model that gives vectors or scores. It has no cache, and takes no `Step`."""
    takes_images: bool = False
    keeps_images_whole: bool = False
    """An image's tokens all see each other, so no chunk of a prompt may end among them."""
    skips_images: bool = False
    """The model could see, and runs without its image encoder."""
    num_adapter_slots: int = 0
    adapter_targets: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The shape of each of the checkpoint's matrices that a LoRA adapter may change."""
    expert_targets: Mapping[int, ExpertSizes] = field(default_factory=dict)
    """By layer, the experts that it may change."""
    num_host_pages: int = 0
    """Each holds one block of one group in host memory."""
    defers_sampling: bool = False
    """Whether the executor is a `DeferringExecutor`."""
    num_state_slots: int = 0
    """With recurrent layers, at least 2. Each holds all their states. They are numbered from 1."""
    blocks_per_slot: int = 0
    """If slots lie over the pool's blocks. Then `num_state_slots` is only their number at first."""
    num_host_snapshots: int = 0
    """Pages of another size, each for one slot of states."""
    route_layout: RouteLayout | None = None
    """With `enable_return_routed_experts`."""
    max_replay_len: int = 0
    """The most tokens that a sequence may bring to the graph "replay": a draft, and one before."""
    has_drafter: bool = False
    """Then a position's cache also depends on the token after it."""
    overlaps_drafts: bool = False
    """Whether it takes steps of the graph "accept", and steps with `lags`."""
    drops_trials: bool = False
    """Whether a draft's recurrent states go to the spare slot, so that each draft is replayed."""
    draft_cost: DraftCost | None = None
    """For this model, if it can take drafts that were not asked for."""

    @property
    def num_groups(self) -> int:
        return len(self.windows)

    @property
    def num_pool_blocks(self) -> int:
        """Of all groups, with those that slots lie over."""
        return self.num_blocks * self.num_groups + (1 + MIN_SLOTS) * self.blocks_per_slot

    @property
    def max_state_slots(self) -> int:
        if not self.blocks_per_slot:
            return self.num_state_slots
        return self.num_pool_blocks // self.blocks_per_slot - 1  # the spare has a run too


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    temperature: float = 1.0
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


class Admission(NamedTuple):
    """A sequence takes a row, or borrows one for a guess. The tokens matter only to penalties."""

    row: int
    settings: SamplerSettings
    seed: int
    prompt_ids: Ints
    output_ids: Ints


class Bias(NamedTuple):
    """What a row may sample from now on, and what to add to the logits of some of those tokens."""

    row: int
    mask: NDArray[np.uint8]
    """A bit for each id, lowest first, set if it is allowed."""
    token_ids: Ints
    """Distinct."""
    values: NDArray[np.float32]


class Image(NamedTuple):
    digest: bytes
    """Equal only for images that encode to equal rows."""
    positions: Ints
    """Rising: the prompt's tokens that the encoder's rows replace."""
    shape: tuple[int, ...]
    pixels: bytes
    """uint8 of that shape, in zlib's format."""
    tiling: Tiling | None = None
    """What is left to do before the model's encoder can take them."""
    grid: tuple[int, int] | None = None
    """With M-RoPE: the height and width that its rows fill, line by line."""

    @property
    def rotary_saving(self) -> int:
        """With M-RoPE it takes only the rotary positions of its longer side: so many fewer."""
        return len(self.positions) - max(self.grid) if self.grid else 0

    @property
    def nbytes(self) -> int:
        """The memory that the image holds while its request waits."""
        return len(self.pixels) + self.positions.nbytes


class ImageSpan(NamedTuple):
    """An image's rows from `first_row` on go to these tokens of a step."""

    image: Image
    first_row: int
    tokens: Ints


class AdapterWrite(NamedTuple):
    """A piece of an adapter goes to its slot. The first one clears the slot."""

    slot: int
    is_first: bool
    piece: Piece


class PageCopies(NamedTuple):
    """Blocks go to pages in host memory, or come from them. No two go to the same place."""

    is_load: bool
    blocks: Ints
    pages: Ints
    of_states: bool = False
    """Then the blocks are slots of recurrent states, which have pages of their own."""


class Handover(NamedTuple):
    """Blocks move out of a slot's way, or are zeroed where a slot has been."""

    sources: Ints
    targets: Ints
    cleared: Ints


class Lags(NamedTuple):
    """By how many tokens a step's sequences may fall short of what the host has planned.

    Attributes:
        rows: [num_seqs] The last "accept" left each one's lag in this row, on the device.
        most: [num_seqs] The length of that draft, or 0 if the host knows where the sequence is.
    """

    rows: Ints
    most: Ints


@dataclass(frozen=True, kw_only=True)
class Step:
    graph: GraphName = "model"
    layout: Layout
    token_ids: Ints
    """[num_tokens] `~row` stands for that row's last token, which only the device knows yet."""
    logit_indices: Ints
    """[num_logits] The tokens whose logits are wanted: the sampled, then the scored tokens."""
    num_logprobs: Ints
    """[num_logits] -1 for none."""
    sample_rows: Ints
    """[num_sampled] Distinct."""
    targets: Ints
    """[num_logits - num_sampled] The prompt token that follows each scored one."""
    admissions: list[Admission] = field(default_factory=list)
    biases: list[Bias] = field(default_factory=list)
    images: list[ImageSpan] = field(default_factory=list)
    rotary_rows: Ints | None = None
    """[num_tokens] With a rope switch: the position, plus the switch in a sequence past it.

    With M-RoPE: the position, less the `rotary_saving` of each image that ended before it.
    """
    adapter_slots: Ints | None = None
    """[num_tokens] -1 for the base model, and None if all are."""
    state_slots: Ints | None = None
    """[num_seqs, 2] With recurrent layers: the slots that each sequence reads and writes."""
    kept_rows: Ints | None = None
    """[num_sampled] Where each sample and its activations stay, if not in `sample_rows`."""
    source_rows: Ints | None = None
    """[num_tokens] For any graph but the model: where each token's input was kept."""
    next_token_ids: Ints | None = None
    """[num_tokens] For the drafter: the token after each, or `~row` where this step samples it."""
    prepares_guess: bool = True
    """Or else the drafter only stores its keys and values, and leaves no state to guess from."""
    lags: Lags | None = None
    """If the step follows drafts whose results are not back. `layout` has them accepted whole."""
    handover: Handover | None = None
    adapter_writes: list[AdapterWrite] = field(default_factory=list)
    copies_before: list[PageCopies] = field(default_factory=list)
    copies_beside: list[PageCopies] = field(default_factory=list)
    """They change no block that this step reads, and read none that it writes.

    The next step waits for them.
    """


def replay_bucket(bucket: Shape, limits: StepLimits, block_size: int, max_len: int) -> Shape:
    """For the replay of drafts that were verified in `bucket`. It has no context to read.

    Each of its sequences brought at least two tokens to that step.
    """
    size = min(bucket.num_tokens, bucket.num_seqs)
    return limits.shape(size, size // 2, max_len, max_seq_blocks=-(-size // block_size))


class LogprobArrays(NamedTuple):
    logprobs: NDArray[np.float32]
    ranks: Ints
    top_ids: Ints
    top_logprobs: NDArray[np.float32]


class RoutedExperts(NamedTuple):
    """Those of a step's tokens, with their cache slots and the step's copies of blocks."""

    ids: ExpertIds
    slots: Ints
    copies: list[PageCopies]


class StepResult(NamedTuple):
    """`Samples` on the host, padding included. Valid until the next step is executed."""

    token_ids: Ints
    """Negative where the logits were not numbers."""
    logprobs: LogprobArrays | None
    routed_experts: RoutedExperts | None = None


class Executor(Protocol):
    """A worker, as the engine sees it."""

    @property
    def info(self) -> WorkerInfo: ...

    def execute(self, step: Step) -> Callable[[], StepResult]:
        """Start a step, and return what waits for its result. Steps run in order.

        Results are waited for in order too. Nobody need wait for "replay" or "accept", and nobody
        waits for "handover".
        """

    def num_late_compilations(self) -> int: ...

    def close(self) -> None: ...


class ControlledExecutor(Executor, Protocol):
    def call(
        self,
        method: str | Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None,
    ) -> list[Any]:
        """Each rank's result of a worker's method. An error is raised once all have ended."""


DeferredSampling = Callable[[list[Bias]], Callable[[], StepResult]]


class DeferringExecutor(Executor, Protocol):
    def defer(self, step: Step) -> DeferredSampling:
        """Start a step whose biases are not known yet. Another step before them abandons it."""
