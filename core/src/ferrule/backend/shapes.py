"""The sizes of a step, and the buckets that steps are padded to. Nothing here imports torch."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from operator import ge
from typing import NamedTuple


class Shape(NamedTuple):
    """The sizes of one step. Prompt chunks and decodes differ only in their query length.

    Attributes:
        num_tokens: Of all sequences together.
        num_seqs: Bounds both the sequences and the rows of logits.
        max_query_len: The most tokens that one sequence brings. In a step of decodes it is 1.
        max_seq_blocks: Cache blocks of the longest context.
        num_blocks: Cache blocks of all contexts together, a shared block counted once for each
            reader.
    """

    num_tokens: int
    num_seqs: int
    max_query_len: int
    max_seq_blocks: int
    num_blocks: int

    def covers(self, other: "Shape") -> bool:
        return all(map(ge, self, other))

    def __str__(self) -> str:
        return (
            f"{self.num_tokens} tokens in {self.num_seqs} sequences, queries to "
            f"{self.max_query_len}, contexts to {self.max_seq_blocks} blocks "
            f"({self.num_blocks} in all)"
        )


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    """What no step exceeds, padding included."""

    max_num_tokens: int
    max_num_seqs: int
    max_seq_blocks: int

    def shape(
        self,
        num_tokens: int,
        num_seqs: int | None = None,
        max_query_len: int | None = None,
        max_seq_blocks: int | None = None,
    ) -> Shape:
        """The largest shape of `num_tokens` within these limits and the sizes given."""
        num_tokens = min(num_tokens, self.max_num_tokens)
        num_seqs = min(num_seqs or num_tokens, num_tokens, self.max_num_seqs)
        max_query_len = min(max_query_len or num_tokens, num_tokens)
        max_seq_blocks = min(max_seq_blocks or self.max_seq_blocks, self.max_seq_blocks)
        return Shape(num_tokens, num_seqs, max_query_len, max_seq_blocks, num_seqs * max_seq_blocks)


class DraftCost(NamedTuple):
    """The most that a draft adds to one sequence's step, in plain steps of a dense model.

    Attributes:
        fixed: For any draft: other kernels, and a device that idles while the host waits.
        per_token: For each of its tokens.
    """

    fixed: float
    per_token: float


class Buckets:
    """The shapes that a backend compiles at start-up.

    A step is padded to the first bucket that covers it, fewest tokens first. If none does, an
    `eager` backend runs the step as it is; for any other the scheduler makes a smaller step.
    """

    def __init__(self, shapes: Iterable[Shape] = (), *, eager: bool = False) -> None:
        self.shapes = tuple(sorted(set(shapes)))
        self.eager = eager

    def bucket(self, shape: Shape) -> Shape | None:
        for bucket in self.shapes[bisect_left(self.shapes, shape) :]:
            if bucket.covers(shape):
                return bucket
        return shape if self.eager else None
