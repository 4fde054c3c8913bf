"""An engine whose pooling model is in another process, here or on a Ray cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from ferrule.scheduling.pooling import Pooled, PoolingEngine
from ferrule.worker.texts import Floats, Texts

from .executor import RankExecutor
from .worker_messages import Pool


class PoolingRank(RankExecutor):
    def pool(self, texts: Texts) -> Callable[[], Floats]:
        return cast(Any, partial(self._wait, self._start(Pool, texts)))


class PoolingRankEngine(PoolingEngine):
    def __init__(self, rank: PoolingRank) -> None:
        super().__init__(rank)
        self._rank = rank

    def pool(self) -> list[Pooled]:
        self._rank.check()  # so that an idle engine notices a dead worker too
        return super().pool()

    def close(self) -> None:
        self._rank.close()  # first, so that no step in flight is waited for
        super().close()
