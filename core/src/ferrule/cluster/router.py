"""Choosing a replica for a request: the one that would be done with it soonest."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from ferrule.scheduling.cache.block_manager import BlockHashes
from ferrule.scheduling.request import Request
from ferrule.worker.protocol import WorkerInfo

# Few samples run to `max_tokens`, so none is expected to be longer than this.
_USUAL_OUTPUT_TOKENS = 256


@dataclass(slots=True)
class Booking:
    """The tokens that a replica is still expected to compute for one request."""

    replica: int
    num_prompt_tokens: int
    num_output_tokens: int


class Router:
    """It guesses at each cache from the prompts sent there. A wrong guess costs only time."""

    def __init__(self, num_replicas: int, info: WorkerInfo, *, prefix_caching: bool) -> None:
        self._info, self._prefix_caching = info, prefix_caching
        self._loads = [0] * num_replicas
        self._caches = [OrderedDict[bytes, None]() for _ in range(num_replicas)]
        self._last = -1

    def book(self, request: Request, replicas: Iterable[int]) -> Booking:
        hashes = self._hashes(request)
        uncached = {
            replica: len(request.prompt_ids) - self._num_cached_tokens(replica, hashes)
            for replica in replicas
        }

        def cost(replica: int) -> tuple[int, int]:
            turn = (replica - self._last - 1) % len(self._loads)
            return self._loads[replica] + uncached[replica], turn

        best = self._last = min(uncached, key=cost)
        self._remember(best, hashes)
        length = min(request.max_tokens or _USUAL_OUTPUT_TOKENS, _USUAL_OUTPUT_TOKENS)
        booking = Booking(best, uncached[best], request.n * length)
        self._loads[best] += booking.num_prompt_tokens + booking.num_output_tokens
        return booking

    def release_prompt(self, booking: Booking) -> None:
        self._loads[booking.replica] -= booking.num_prompt_tokens
        booking.num_prompt_tokens = 0

    def release(self, booking: Booking) -> None:
        self._loads[booking.replica] -= booking.num_prompt_tokens + booking.num_output_tokens

    def forget_prefixes(self) -> None:
        for cache in self._caches:
            cache.clear()

    def _hashes(self, request: Request) -> list[bytes]:
        if not self._prefix_caching:
            return []
        size, prompt_ids = self._info.block_size, request.prompt_ids
        chain = BlockHashes(size, request.cache_root, request.images)
        return chain.between(prompt_ids, 0, (len(prompt_ids) - 1) // size)

    def _num_cached_tokens(self, replica: int, hashes: list[bytes]) -> int:
        hits = takewhile(self._caches[replica].__contains__, hashes)
        return self._info.block_size * sum(1 for _ in hits)

    def _remember(self, replica: int, hashes: list[bytes]) -> None:
        cache = self._caches[replica]
        for digest in reversed(hashes):  # a prefix's end is evicted first
            cache[digest] = None
            cache.move_to_end(digest)
        info = self._info
        while len(cache) > info.num_blocks + info.num_host_pages // info.num_groups:
            cache.popitem(last=False)
