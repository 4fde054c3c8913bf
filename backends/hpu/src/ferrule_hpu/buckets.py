"""The warm-up list.

Attention reads one flat list of a step's blocks, so a bucket has two sizes that cost: its tokens
and its blocks. The defaults leave out the pairs that a neighbour serves almost as well.
"""

import logging
from collections.abc import Iterator

from ferrule.backend import Shape, StepLimits

from .settings import Range, Settings

logger = logging.getLogger(__name__)

_PROMPT_SEQS = 32  # the sequences in a step with prompts, and the prompt tokens that it can score
_MAX_GATHER_BYTES = 2**31  # of one layer in one step. More sequences than fit take turns
_FINE_BLOCKS = 256  # from here on blocks cost about as much to read as weights: take half steps
_MANY_BUCKETS = 200


class Bucketing:
    def __init__(
        self, settings: Settings, limits: StepLimits, block_size: int, block_bytes: int
    ) -> None:
        """`block_bytes` is one block of one layer."""
        self._settings, self._limits, self._block_size = settings, limits, block_size
        self._max_blocks = max(limits.max_seq_blocks, _MAX_GATHER_BYTES // block_bytes)

    def shapes(self) -> set[Shape]:
        shapes = {*self._decodes(), *self._prompts()}
        if len(shapes) > _MANY_BUCKETS:
            logger.warning(
                "There are %d buckets to compile; for fewer, raise the VLLM_*_BUCKET_STEP sizes, "
                "lower max_model_len or use exponential buckets",
                len(shapes),
            )
        return shapes

    def _decodes(self) -> Iterator[Shape]:
        most_seqs, most_blocks = self._limits.max_num_seqs, self._max_blocks
        batches = self._asked("decode_bs", 1, 32, most_seqs, limit="max_num_seqs") or sorted(
            {1, min(8, most_seqs), *exponential(32, 1, most_seqs)}
        )
        reach = most_seqs * self._limits.max_seq_blocks
        asked = self._asked("decode_block", 128, 128, min(most_blocks, reach), ceiling=reach)
        halves = exponential(_FINE_BLOCKS * 3 // 2, 1, most_blocks)
        ladder = sorted({*exponential(16, 1, most_blocks), *halves})
        for size in batches:
            # With long contexts the blocks are the cost, and a larger batch is nearly free.
            top = most_blocks if size == batches[-1] else 16 * size
            usual = [count for count in ladder if 2 * size <= count <= top]
            for count in asked or usual or ladder[-1:]:
                yield self._shape(size, size, 1, max(count, size))

    def _prompts(self) -> Iterator[Shape]:
        sizes, num_seqs = self._prompt_sizes()
        longest, first = self._limits.max_seq_blocks, max(self._blocks(sizes[-1]), 4)
        asked = self._asked("prompt_ctx", 0, first, longest, limit="max_model_len")
        ladder = asked or [first, *exponential(2 * first, 1, max(longest, first))]
        for size in sizes:
            is_smallest, is_largest = size == sizes[0], size == sizes[-1]
            contexts = ladder if asked or is_largest else ladder[::4]
            for context in [*contexts, *[max(longest, first)] * (is_smallest or is_largest)]:
                own = self._blocks(size)
                count = min(own + context, max(own + ladder[0], longest))
                # Each query meets each block, so only cheap buckets take several sequences.
                is_shared = is_smallest or count <= own + ladder[0]
                yield self._shape(size, num_seqs if is_shared else 1, size, count)

    def _prompt_sizes(self) -> tuple[list[int], int]:
        """Prompts are packed end to end, so a batch and a length matter only as their product."""
        budget, block = self._limits.max_num_tokens, self._block_size
        batches = self._asked("prompt_bs", 1, 1, 1, ceiling=self._limits.max_num_seqs) or [1]
        lengths = self._asked("prompt_query", block, block, budget, limit="max_num_batched_tokens")
        lengths = lengths or exponential(block, 1, budget)
        if (largest := batches[-1] * lengths[-1]) > budget:
            logger.warning(
                f"Prompt buckets of up to {batches[-1]:,} x {lengths[-1]:,} = {largest:,} tokens "
                f"are cut to {budget:,}, which is max_num_batched_tokens"
            )
        sizes = {min(batch * length, budget) for batch in batches for length in lengths}
        return sorted(sizes), max(batches[-1], _PROMPT_SEQS)

    def _asked(
        self, name: str, low: int, step: int, high: int, *, limit: str = "", ceiling: int = 0
    ) -> list[int]:
        """The user's sizes, if any, with these defaults. They stop at `ceiling`, or at `high`."""
        given, strategy = self._settings.ranges[name], self._settings.bucketing_strategy
        if given == Range() and strategy != "lin":
            return []
        ceiling = ceiling or high
        low = low if given.min is None else given.min
        high = max(high, given.min or 0) if given.max is None else given.max
        if high > ceiling:
            cause = f"{limit} allows" if limit else "max_num_seqs and max_model_len allow"
            logger.warning(f"{name} buckets of up to {high:,} are cut to {ceiling:,}, as {cause}")
        ladder = exponential if strategy == "exp" else linear
        return ladder(low, given.step or step, min(high, ceiling))

    def _blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _shape(self, num_tokens: int, num_seqs: int, max_query_len: int, num_blocks: int) -> Shape:
        most = self._limits.shape(num_tokens, num_seqs, max_query_len, num_blocks)
        return most._replace(num_blocks=min(num_blocks, most.num_blocks))


def linear(low: int, step: int, high: int) -> list[int]:
    """Doubling from `low` while below `step`, then the multiples of `step`, and `high`."""
    ramp = [low << power for power in range(step.bit_length()) if low << power < step]
    multiples = range(-(-low // step) * step, high, step)
    return sorted({min(size, high) for size in (low, *ramp, *multiples, high)})


def exponential(low: int, step: int, high: int) -> list[int]:
    """Doubling from `low`, rounded up to multiples of `step` once past it, and `high`."""
    doubled = [(low or step) << power for power in range(high.bit_length())]
    rounded = [size if size < step else -(-size // step) * step for size in doubled]
    return sorted({min(size, high) for size in (low, *rounded, high)})
