"""What goes into the engine and what comes out: token ids, already validated."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, Self

from ferrule.backend.layout import Ints
from ferrule.weights.adapter import Adapter
from ferrule.worker.protocol import ExpertIds, Image, SamplerSettings

from .bad_words import BadWords
from .grammar.grammar import Grammar
from .thinking_budget import ThinkingBudget

FinishReason = Literal["stop", "length", "error"]
_LISTS = ("stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words")


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    request_id: str
    prompt_ids: Ints
    num_system_tokens: int = 0
    """Those that other conversations may begin with. Only recurrent layers need to know."""
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None
    settings: SamplerSettings = field(default_factory=SamplerSettings)
    n: int = 1
    seed: int | None = None
    """Sample `i` uses `seed + i`. Without one, the engine's generator picks it."""
    max_tokens: int | None = 16
    """None is as many as the context and the cache hold."""
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    """All that end a sample, EOS included."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: frozenset[int] | None = None
    bad_words: BadWords | tuple[tuple[int, ...], ...] = ()
    """A front end compiles them, which keeps that work out of the step loop."""
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    vocabulary: list[bytes] | None = field(default=None, repr=False)
    """The bytes of each of the model's ids, after `SPECIAL` if it is a special token.

    An engine needs it once, with its first grammar or thinking budget.
    """
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    routed_experts_start: int = 0
    """The first position whose experts are reported, if the engine reports any."""
    priority: int = 0
    """Lower goes first."""
    cache_salt: str | None = None
    stream: bool = False
    """Report each token. Otherwise only the first and the end are reported, which is cheaper."""

    @property
    def cache_root(self) -> tuple[str | None, bytes | None]:
        """What its keys and values depend on, or may be shared under, beside the prompt."""
        return self.cache_salt, self.adapter.digest if self.adapter else None

    @property
    def lists(self) -> dict[str, Any]:
        """Its lists of tokens. Prompts that came together have the very same objects here."""
        return {name: getattr(self, name) for name in _LISTS}

    @property
    def needs_host(self) -> bool:
        """Whether the host must see a guess, to make the bias or the history that follows it."""
        return self.is_biased or self.settings.has_penalties

    @property
    def is_biased(self) -> bool:
        bans = self.allowed_token_ids or self.bad_words or self.min_tokens or self.grammar
        return bool(self.logit_bias or bans or self.thinking_budget)


class TokenLogprobs(NamedTuple):
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Update(NamedTuple):
    """What one sample gained since its last update."""

    request_id: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    """One for each of `token_ids`, if asked for."""
    finish_reason: FinishReason | None
    """"error" means that no token could be sampled: the logits were NaN, or all forbidden."""
    prompt_logprobs: list[TokenLogprobs] | None
    """One for each prompt token after the first. It comes once, with sample 0's first token."""
    num_cached_tokens: int
    scheduled_at: float
    """When the request first ran, by `time.monotonic`."""
    error: str | None = None
    """What went wrong, if "error" has another cause than the logits."""
    weight_version: int | None = None
    """Only from replicas, whose news may come after that of an update."""
    routed_experts: ExpertIds | None = None
    """Of the tokens that led to these: at first the prompt too, and never the last one."""


@dataclass(slots=True)
class Stats:
    num_running: int = 0
    """Requests with a sample in a row."""
    num_waiting: int = 0
    num_used_blocks: int = 0
    num_used_host_pages: int = 0
    num_late_compilations: int = 0
    # The rest count up from the start.
    num_steps: int = 0
    num_preemptions: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_restored_tokens: int = 0
    """Those whose blocks came back from host memory."""
    num_restored_snapshots: int = 0
    num_computed_tokens: int = 0
    num_generated_tokens: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_by_position: tuple[int, ...] = ()
    """One for each place in a draft."""

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.num_accepted_by_position)

    def count_draft(self, length: int, num_accepted: int) -> None:
        self.num_drafts += 1
        self.num_draft_tokens += length
        counts = zip_longest(self.num_accepted_by_position, [1] * num_accepted, fillvalue=0)
        self.num_accepted_by_position = tuple(map(sum, counts))
        self.num_generated_tokens += num_accepted + 1

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(_total, zip(*map(astuple, parts), strict=True)))


def _total(values: tuple[Any, ...]) -> Any:
    if isinstance(values[0], tuple):
        return tuple(map(sum, zip_longest(*values, fillvalue=0)))
    return sum(values)
