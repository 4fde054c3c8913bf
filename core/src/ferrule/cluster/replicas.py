"""Several engines behind the interface of one. Each steps at its own pace."""

import itertools
import logging
import math
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from ferrule.ipc.channel import encode
from ferrule.scheduling.control import Method
from ferrule.scheduling.engine import check_fit
from ferrule.scheduling.request import Request, Stats, Update

from .engine_messages import Abort, ResetPrefixCache, Steered
from .interrupts import whole
from .replica import HasDescriptor, Replica, ReplicaProcess, readable, wait_for_all
from .router import Booking, Router

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
# Past the timeout, for a replica to say which of its own ranks is stuck.
_GRACE_SECONDS = 3


@dataclass(slots=True)
class _RoutedRequest:
    request_id: str
    request: Request
    """Under an id that is never used again, so late news of it reaches no other."""
    booking: Booking
    has_reported: bool = False
    finished: set[int] = field(default_factory=set)


class Replicas:
    def __init__(
        self,
        start: Callable[[int], ReplicaProcess],
        count: int,
        *,
        seed: int,
        prefix_caching: bool,
        timeout: float,
    ) -> None:
        self._pid, self._timeout = os.getpid(), timeout
        self._processes: list[ReplicaProcess] = []
        self._alive: dict[int, Replica] = {}
        try:
            self._processes += map(start, range(count))
            self._replicas = wait_for_all(self._processes)
        except BaseException:
            self.close()
            raise
        self._alive.update(enumerate(self._replicas))
        infos = [replica.info for replica in self._replicas]
        self.info = replace(  # any request must fit any replica
            infos[0],
            num_blocks=min(info.num_blocks for info in infos),
            max_model_len=min(info.max_model_len for info in infos),
            max_num_seqs=sum(info.max_num_seqs for info in infos),
        )
        self._router = Router(count, self.info, prefix_caching=prefix_caching)
        self._random = random.Random(seed)
        self._serials = itertools.count()
        self._requests: dict[str, _RoutedRequest] = {}  # by the replicas' id
        self._keys: dict[str, str] = {}  # by the caller's id
        self._vocabulary: list[bytes] | None = None
        self._alarms: list[HasDescriptor] = []
        self._end = ""
        self._is_held, self._weight_version = False, 0
        self._backlog: list[Update] = []  # what came while they were being steered

    @property
    def has_unfinished(self) -> bool:
        return bool(self._requests or self._backlog)

    def wake_for(self, source: HasDescriptor) -> None:
        """`step` returns as soon as this can be read, so that a new request waits for no step."""
        self._alarms.append(source)

    def check(self, request: Request) -> int:
        return check_fit(request, self.info)

    def add(self, request: Request) -> None:
        self._check_alive()
        self._vocabulary = request.vocabulary or self._vocabulary
        self.check(request)
        if request.request_id in self._keys:
            raise ValueError(f"request id {request.request_id!r} is in use; pass a new one")
        # Left to the replicas, whose generators are alike, equal prompts would get equal samples.
        seed = self._random.getrandbits(64) if request.seed is None else request.seed
        keyed = replace(request, request_id=str(next(self._serials)), seed=seed)
        with whole(self._stop):
            self._requests[keyed.request_id] = _RoutedRequest(
                request.request_id, keyed, self._send(keyed)
            )
            self._keys[request.request_id] = keyed.request_id

    def abort(self, request_id: str, index: int | None = None) -> None:
        if self._backlog and index is None:  # the id may soon be another request's
            self._backlog = [each for each in self._backlog if each.request_id != request_id]
        if (key := self._keys.get(request_id)) is None:
            return
        routed = self._requests[key]
        with whole(self._stop):
            replica = self._replicas[routed.booking.replica]
            replica.flush(self._vocabulary)
            replica.channel.send(Abort([(key, index)]))
            if index is None:
                self._remove(routed)
            else:
                self._finish(routed, index)

    def step(self) -> list[Update]:
        """Waits a while for any replica's news, and gives all that has come."""
        self._check_alive()
        with whole(self._stop):
            for replica in self._alive.values():
                replica.flush(self._vocabulary)
        updates, self._backlog = self._backlog, []
        updates += self._listen(_POLL_SECONDS if self._requests and not updates else 0)
        self._check_alive()
        return updates

    def hold(self, is_held: bool, weight_version: int) -> None:
        self._is_held, self._weight_version = is_held, weight_version
        self._ask("hold", is_held, weight_version)

    def restart(self) -> None:
        self._router.forget_prefixes()
        self._ask("restart")

    def call(
        self, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any], timeout: float | None
    ) -> list[Any]:
        """The results of the living replicas' ranks, replica by replica."""
        results = self._ask("call", method, args, dict(kwargs), timeout, timeout=timeout)
        return list(itertools.chain(*results))

    def clear(self) -> None:
        if os.getpid() == self._pid:
            self._backlog.clear()
            for request_id in list(self._keys):
                self.abort(request_id)
            self.reset_prefix_cache()

    def reset_prefix_cache(self) -> bool:
        if self._requests:
            return False
        with whole(self._stop):
            self._router.forget_prefixes()
            for replica in self._alive.values():
                replica.channel.send(ResetPrefixCache())
        return True

    def stats(self) -> Stats:
        """Sums, but for the used blocks: the replicas' mean share of `info.num_blocks`."""
        if not self._requests and os.getpid() == self._pid:
            self._listen(0)
        alive = self._alive.values()
        num_running = min(sum(each.stats.num_running for each in alive), len(self._requests))
        used = sum(each.stats.num_used_blocks / each.info.num_blocks for each in alive)
        return replace(
            Stats.total([each.stats for each in self._replicas]),
            num_running=num_running,
            num_waiting=len(self._requests) - num_running,
            num_used_blocks=math.ceil(used / max(len(alive), 1) * self.info.num_blocks),
        )

    def close(self) -> None:
        if os.getpid() == self._pid:  # or else a fork is exiting, and they are not its to end
            self._stop("the engine was shut down")

    def _check_alive(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("this engine belongs to the process that made it; make a new one")
        if not self._alive:
            raise RuntimeError(self._end)

    def _send(self, request: Request) -> Booking:
        booking = self._router.book(request, self._alive)
        self._alive[booking.replica].add(request)
        return booking

    def _ask(self, order: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """Each replica's answer. An error is raised once all have answered or died."""
        self._check_alive()
        encode(args)  # what cannot be sent must raise before any replica has it
        with whole(self._stop):
            for replica in self._alive.values():
                replica.ask(order, args)
        while any(replica.num_unanswered for replica in self._alive.values()):
            self._backlog += self._listen(_POLL_SECONDS, timeout, heeds_alarms=False)
        self._check_alive()
        answers = [cast(Steered, replica.answer) for replica in self._alive.values()]
        if failure := next((each.failure for each in answers if each.failure), None):
            raise failure.as_error()
        return [each.value for each in answers]

    def _listen(
        self, seconds: float, timeout: float | None = None, *, heeds_alarms: bool = True
    ) -> list[Update]:
        began, timeout = time.monotonic(), timeout or self._timeout
        alarms = self._alarms if heeds_alarms else []
        ready = readable([*(each.channel for each in self._alive.values()), *alarms], seconds)
        waited = min(time.monotonic() - began, seconds)  # more, if we were suspended too
        updates: list[Update] = []
        with whole(self._stop):
            for replica in self._alive.values():
                if replica.channel.fileno() in ready:
                    updates += filter(None, map(self._take, replica.read()))
                elif replica.num_unanswered or (replica.num_requests and not self._is_held):
                    replica.silence += waited
                if replica.silence > timeout + _GRACE_SECONDS:
                    limit = f"distributed_timeout_seconds={timeout:g}"
                    replica.fault = f"replica {replica.index} stopped responding for {limit}"
            if dead := [index for index, replica in self._alive.items() if replica.fault]:
                updates += self._bury(dead)
        return updates

    def _take(self, update: Update) -> Update | None:
        routed = self._requests.get(update.request_id)
        if routed is None or update.index in routed.finished:
            return None
        if not routed.has_reported:
            routed.has_reported = True
            self._router.release_prompt(routed.booking)
        if update.finish_reason:
            self._finish(routed, update.index)
        return update._replace(request_id=routed.request_id, weight_version=self._weight_version)

    def _bury(self, dead: list[int]) -> list[Update]:
        """Their requests begin again elsewhere, unless a caller has seen a part of the answer."""
        reasons = {index: self._alive.pop(index).fault for index in dead}
        for index, reason in reasons.items():
            logger.error("%s; %d of %d left", reason, len(self._alive), len(self._replicas))
            self._end = f"no replica is left; {reason}"
            self._processes[index].stop(at_once=True)
            self._processes[index].channel.close()
        errors: list[Update] = []
        for routed in [
            routed for routed in self._requests.values() if routed.booking.replica in reasons
        ]:
            if routed.has_reported or not self._alive:
                errors += _errors(routed, reasons[routed.booking.replica])
                self._remove(routed)
            else:
                routed.booking = self._send(routed.request)
        return errors

    def _finish(self, routed: _RoutedRequest, index: int) -> None:
        routed.finished.add(index)
        if len(routed.finished) == routed.request.n:
            self._remove(routed)

    def _remove(self, routed: _RoutedRequest) -> None:
        del self._requests[self._keys.pop(routed.request_id)]
        self._router.release(routed.booking)
        self._replicas[routed.booking.replica].num_requests -= 1

    def _stop(self, reason: str) -> None:
        self._end = reason
        self._alive.clear()
        for process in self._processes:
            process.channel.close()
        for process in self._processes:
            process.stop()


def _errors(routed: _RoutedRequest, reason: str) -> list[Update]:
    unfinished = (index for index in range(routed.request.n) if index not in routed.finished)
    return [
        Update(routed.request_id, index, [], None, "error", None, 0, 0, error=reason)
        for index in unfinished
    ]
