"""The ways in which the scheduler can bring a sequence to a backend.

Each returns its completions with whole rows of logprobs, and makes sure that what it is named
for really happened. Each has prompts of its own, so stale cache blocks cannot stand in for new.
"""

import itertools
import zlib
from typing import Any

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.scheduling.request import Request
from ferrule.worker.protocol import Executor

from .check import require
from .driver import Completion, complete, new_engine


class Traffic:
    """Seeded prompts and requests."""

    def __init__(self, worker: Executor, name: str) -> None:
        self._vocab_size = worker.info.vocab_size
        self._random = np.random.default_rng(zlib.crc32(name.encode()))
        self._ids = itertools.count()

    def prompt(self, num_tokens: int) -> Ints:
        return self._random.integers(self._vocab_size, size=num_tokens, dtype=np.int32)

    def request(self, prompt: int | Ints, max_tokens: int | None, **fields: Any) -> Request:
        return Request(
            request_id=str(next(self._ids)),
            prompt_ids=self.prompt(prompt) if isinstance(prompt, int) else prompt,
            max_tokens=max_tokens,
            seed=int(self._random.integers(2**62)),
            **{"logprobs": self._vocab_size, **fields},
        )


def alone(worker: Executor) -> list[Completion]:
    """One sequence at a time, from a prompt of one token and across the edge of a block."""
    traffic, engine = Traffic(worker, "alone"), new_engine(worker)
    requests = traffic.request(1, 3), traffic.request(2 * worker.info.block_size - 2, 5)
    return [each for request in requests for each in complete(engine, [request])]


def batched(worker: Executor) -> list[Completion]:
    """More ragged requests than there are rows, so prompts join decodes and rows change hands."""
    traffic, size = Traffic(worker, "batched"), worker.info.block_size
    lengths = [size - 1, 1, 2 * size + 3, size, 2, size + 1, 100]
    lengths += [1 + index % 5 for index in range(worker.info.max_num_seqs - 3)]
    requests = [traffic.request(length, 3 + index % 6) for index, length in enumerate(lengths)]
    return complete(new_engine(worker), requests)


def chunked(worker: Executor) -> list[Completion]:
    """Prompts are cut into chunks of 13 tokens or fewer, which begin anywhere in a block."""
    traffic, engine = Traffic(worker, "chunked"), new_engine(worker, max_num_tokens=13)
    completions = complete(engine, [traffic.request(length, 3) for length in (3, 50, 27)])
    require(engine.stats().num_steps > 80 // 13, "no prompt was chunked")
    return completions


def preempted(worker: Executor) -> list[Completion]:
    """The cache runs out, so a sequence loses its blocks and is computed again as one prompt."""
    traffic, size = Traffic(worker, "preempted"), worker.info.block_size
    # A short window would give a prompt's first block back, which leaves room for both.
    held = 1 if any(window and window < size for window in worker.info.windows) else 2
    engine = new_engine(worker, num_blocks=2 * held + 1, prefix_caching=False)
    completions = complete(engine, [traffic.request(held * size - 6, 12) for _ in range(2)])
    require(engine.stats().num_preemptions, "no sequence was preempted")
    return completions


def cached(worker: Executor) -> list[Completion]:
    """Prompts begin with cached blocks, some of which are filled in the very same step."""
    traffic, engine, size = Traffic(worker, "cached"), new_engine(worker), worker.info.block_size
    prompt = traffic.prompt(2 * size + 5)
    fork = np.concatenate((prompt[: size + 2], traffic.prompt(4)))
    completions = complete(engine, [traffic.request(prompt, 2), traffic.request(fork, 3)])
    later = prompt, prompt[: 2 * size + 1]
    completions += complete(engine, [traffic.request(each, 3) for each in later])
    hits = [completion.num_cached_tokens for completion in completions]
    require(hits == [0, size, 2 * size, 2 * size], f"the prefix cache gave hits of {hits} tokens")
    return completions


def n_samples(worker: Executor) -> list[Completion]:
    """More samples than there are rows share one prompt's blocks, and then go their own ways."""
    info = worker.info
    request = Traffic(worker, "n").request(2 * info.block_size + 1, 3, n=info.max_num_seqs + 3)
    completions = complete(new_engine(worker, prefix_caching=False), [request])
    require(len({tuple(c.output_ids) for c in completions}) > 1, "all samples are alike")
    return completions


def prompt_logprobs(worker: Executor) -> list[Completion]:
    """`logit_indices` names tokens inside a prompt, beside the last tokens of other sequences."""
    traffic, vocab_size = Traffic(worker, "prompt logprobs"), worker.info.vocab_size
    scored = [traffic.request(length, 2, prompt_logprobs=vocab_size) for length in (45, 2)]
    completions = complete(new_engine(worker), [traffic.request(4, 4), *scored])
    num_rows = [len(completion.rows) for completion in completions]
    require(num_rows == [4, 46, 3], f"the requests got {num_rows} rows of logprobs")
    return completions


def longest(worker: Executor) -> list[Completion]:
    """Contexts grow from one bucket into the next, and up to `max_model_len`."""
    traffic, limit = Traffic(worker, "longest"), worker.info.max_model_len
    engine = new_engine(worker)
    completions = complete(engine, [traffic.request(63, 4)])
    ends = complete(engine, [traffic.request(limit - left, None) for left in (9, 5, 1)])
    lengths = [len(completion.input_ids) + 1 for completion in ends]
    require(lengths == [limit] * 3, f"sequences ended at {lengths} tokens, not at {limit}")
    return completions + ends


SCENARIOS = {
    "alone": alone,
    "batched": batched,
    "chunked": chunked,
    "preempted": preempted,
    "cached": cached,
    "n": n_samples,
    "prompt-logprobs": prompt_logprobs,
    "max-model-len": longest,
}
