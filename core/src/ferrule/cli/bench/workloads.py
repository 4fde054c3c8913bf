"""The fixed work behind every speed figure: token ids in, and a set number of tokens out.

Changing a length or a seed here makes new figures incomparable with published ones.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

TOKEN_IDS = range(100, 30_000)


class Job(NamedTuple):
    prompt_ids: list[int]
    max_tokens: int


class Timed(NamedTuple):
    seconds: float
    replies: list[list[int]]
    """The tokens of each job's first sample."""


@dataclass(frozen=True)
class Workload:
    name: str
    num_prompts: int
    prompt_len: int | tuple[int, int]
    """A pair is a range, ends included, that each prompt draws from."""
    max_tokens: int | tuple[int, int]
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    logprobs: int | None = None
    prefix_len: int = 0
    """Tokens that all prompts share, before their own."""
    num_turns: int = 1
    """With several, each prompt begins a conversation, and the jobs are their turns."""

    def jobs(self, repeat: int) -> list[Job]:
        """Repeats have equal lengths and unlike tokens, so none finds another's cached prefix."""
        lengths, tokens = random.Random(0), random.Random(f"{self.name}/{repeat}")

        def draw(size: int | tuple[int, int]) -> int:
            return size if isinstance(size, int) else lengths.randint(*size)

        num_jobs = self.num_prompts * self.num_turns
        sizes = [(draw(self.prompt_len), draw(self.max_tokens)) for _ in range(num_jobs)]

        def token_ids(count: int) -> list[int]:
            return [tokens.choice(TOKEN_IDS) for _ in range(count)]

        prefix = token_ids(self.prefix_len)
        return [
            Job(prefix * (index < self.num_prompts) + token_ids(size), new)
            for index, (size, new) in enumerate(sizes)
        ]

    def run(self, jobs: list[Job], generate: Callable[[list[Job]], Timed]) -> float:
        """The seconds that `generate` took over all turns. Each prompt holds its whole history."""
        histories: list[list[int]] = [[]] * (count := len(jobs) // self.num_turns)
        total = 0.0
        for start in range(0, len(jobs), count):
            turn = [
                Job(history + job.prompt_ids, job.max_tokens)
                for history, job in zip(histories, jobs[start : start + count], strict=True)
            ]
            seconds, replies = generate(turn)
            histories = [job.prompt_ids + reply for job, reply in zip(turn, replies, strict=True)]
            total += seconds
        return total

    def within(self, others: Sequence["Workload"]) -> "Workload":
        """With no more prompts than the largest of `others` has, and none longer."""
        sizes: dict[str, Any] = {
            name: min(getattr(self, name), max(_most(getattr(each, name)) for each in others))
            for name in ("num_prompts", "prompt_len", "max_tokens")
        }
        return replace(self, **sizes)

    def num_generated(self, jobs: list[Job]) -> int:
        return self.n * sum(job.max_tokens for job in jobs)

    @property
    def counts_prompts(self) -> bool:
        """Generated tokens count; or prompt tokens, where reading the prompts is all the work."""
        return self.max_tokens == 1

    def num_counted(self, jobs: list[Job]) -> int:
        if self.counts_prompts:
            return sum(len(job.prompt_ids) for job in jobs)
        return self.num_generated(jobs)


def _most(size: int | tuple[int, int]) -> int:
    return size if isinstance(size, int) else size[1]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", 1, 128, 256, temperature=0.0),
        Workload("batch32", 32, 512, 256, temperature=0.8, top_p=0.95),
        Workload("mixed", 256, (100, 1024), (100, 1024)),
        Workload("prefill", 16, 4096, 1, temperature=0.0),
        Workload("best_of", 1, 2048, 128, n=512),
        Workload("many", 1, 8, 150, n=4096),
        Workload("random", 1000, 1024, 128),
        Workload("cpu_single", 1, 128, 128, temperature=0.0),
        Workload("cpu_prefill", 1, 512, 1, temperature=0.0),
        Workload("cpu_batch32", 32, 128, 128, temperature=0.0),
    )
}
OFFLINE_WORKLOADS = WORKLOADS | {
    "sessions": Workload("sessions", 24, (500, 2500), 120, prefix_len=6000, num_turns=5),
    "rollouts": Workload("rollouts", 48, 400, 300, n=8, logprobs=1),
}
"""With those that only the offline benchmark runs."""
