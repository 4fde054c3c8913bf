"""Beam search, as one-token requests whose shared prefixes the cache keeps."""

import heapq
from collections.abc import Collection, Iterable
from dataclasses import MISSING, dataclass, field

from ferrule.text import checks

from .lora import LoRARequest
from .options import check_options, integer, number, option, refused, vllm_keywords
from .outputs import Logprob


@vllm_keywords(
    unsupported=refused("constrained beams", "structured_outputs allowed_token_ids")
    | refused("watermarks", "watermarking", False)
)
@dataclass(slots=True)
class BeamSearchParams:
    """Beams go by the raw logprobs, so that `temperature` changes nothing, as in vLLM."""

    beam_width: int = option(MISSING, integer(1), "the beams that are kept, and returned")
    max_tokens: int = option(MISSING, integer(1), "most new tokens")
    ignore_eos: bool = option(False, checks.flag, "let no token end a beam")
    temperature: float = option(0.0, number(0, 2), "")
    length_penalty: float = option(
        1.0, number(-16, 16), "a beam's score is its logprob over its new tokens to this power"
    )
    include_stop_str_in_output: bool = option(False, checks.flag, "")
    skip_special_tokens: bool = option(True, checks.flag, "leave special tokens out of the text")

    def __post_init__(self) -> None:
        for name in ("beam_width", "max_tokens"):  # these have no default for None to stand for
            checks.integer(name, getattr(self, name))
        check_options(self)


@dataclass(slots=True)
class BeamSearchSequence:
    """One beam.

    Attributes:
        tokens: The prompt's and the new ones. `text` has both too.
        logprobs: For each new token, those of the candidates in its place.
    """

    tokens: list[int]
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best first."""


_Candidate = tuple[float, BeamSearchSequence, int, dict[int, Logprob]]
"""The logprob of a beam with one more token, the beam, the token, and the token's row."""


class Beams:
    """The search for one prompt.

    Attributes:
        open: The beams that want the logprobs of their next token.
        ended: The best of the others, the best first.
    """

    def __init__(
        self,
        first: BeamSearchSequence,
        params: BeamSearchParams,
        stop_ids: Collection[int],
        max_model_len: int,
    ) -> None:
        self.open: list[BeamSearchSequence] = [first]
        self.ended: list[BeamSearchSequence] = []
        self._params, self._stop_ids = params, stop_ids
        self._max_len = min(len(first.tokens) + params.max_tokens, max_model_len)

    def advance(self, rows: Iterable[dict[int, Logprob]]) -> None:
        """Take the candidates for the next token of each open beam."""
        going: list[_Candidate] = []
        stopping: list[_Candidate] = []
        for beam, row in zip(self.open, rows, strict=True):
            for token_id, each in row.items():
                candidate = beam.cum_logprob + each.logprob, beam, token_id, row
                (stopping if token_id in self._stop_ids else going).append(candidate)
        self.open, ended = self._best(going), self._best(stopping)
        for beam in ended:
            beam.finish_reason = "stop"
        if self.open and len(self.open[0].tokens) == self._max_len:
            for beam in self.open:
                beam.finish_reason = "length"
            self.open, ended = [], ended + self.open
        self.ended = heapq.nlargest(self._params.beam_width, self.ended + ended, self._score)

    def _best(self, candidates: list[_Candidate]) -> list[BeamSearchSequence]:
        """All are of one length, and only those that stay have their tokens copied."""
        best = heapq.nlargest(self._params.beam_width, candidates, lambda each: each[0])
        return [
            BeamSearchSequence([*beam.tokens, new], [*beam.logprobs, row], beam.lora_request, total)
            for total, beam, new, row in best
        ]

    def _score(self, beam: BeamSearchSequence) -> float:
        return beam.cum_logprob / len(beam.logprobs) ** self._params.length_penalty
