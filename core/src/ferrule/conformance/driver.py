"""Running requests to their end, and keeping whole rows of logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request, TokenLogprobs
from ferrule.worker.protocol import Executor, WorkerInfo

from .check import require


@dataclass
class Completion:
    request: Request
    index: int
    output_ids: list[int] = field(default_factory=list)
    rows: list[NDArray[np.float32]] = field(default_factory=list)
    """Logprobs by token id, NaN where not reported. The last row is about the last token."""
    num_cached_tokens: int = 0

    @property
    def input_ids(self) -> list[int]:
        """The tokens that went through the model: all but the last."""
        return [*self.request.prompt_ids.tolist(), *self.output_ids[:-1]]


def new_engine(
    worker: Executor,
    *,
    num_blocks: int | None = None,
    max_num_tokens: int | None = None,
    prefix_caching: bool = True,
) -> Engine:
    """A fresh scheduler over a running worker, perhaps with less cache or a smaller budget."""
    info = worker.info
    limits = replace(info.limits, max_num_tokens=max_num_tokens or info.limits.max_num_tokens)
    info = replace(info, num_blocks=num_blocks or info.num_blocks, limits=limits)
    return Engine(_Narrowed(worker, info), prefix_caching=prefix_caching)


def complete(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    """Every sample of every request, in order."""
    completions = {(r.request_id, i): Completion(r, i) for r in requests for i in range(r.n)}
    for request in requests:
        engine.add(request)
    while engine.has_unfinished:
        for update in engine.step():
            completion = completions[update.request_id, update.index]
            completion.output_ids += update.token_ids
            completion.num_cached_tokens = update.num_cached_tokens
            reports = (update.prompt_logprobs or []) + (update.logprobs or [])
            completion.rows += [_row(report, engine.info.vocab_size) for report in reports]
            require(
                update.finish_reason != "error",
                f"the logits were not numbers after a prompt of "
                f"{len(completion.request.prompt_ids)} and {len(completion.output_ids)} new tokens",
            )
    return list(completions.values())


def _row(report: TokenLogprobs, vocab_size: int) -> NDArray[np.float32]:
    row = np.full(vocab_size, np.nan, np.float32)
    row[report.top_ids] = report.top_logprobs
    return row


class _Narrowed:
    def __init__(self, worker: Executor, info: WorkerInfo) -> None:
        self.info = info
        self.execute = worker.execute
        self.defer = getattr(worker, "defer", None)
        self.num_late_compilations = worker.num_late_compilations

    def close(self) -> None:
        """The worker is only borrowed."""
