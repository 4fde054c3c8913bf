"""What a trainer calls on an engine: new weights, sleep, pauses, and its own code in workers."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ferrule.scheduling.control import SLEEP_TAGS, Status
from ferrule.text import checks

if TYPE_CHECKING:
    from ferrule.frontend.dispatcher import Dispatcher
    from ferrule.weights.update import Tensors

    Weights = Tensors | str | os.PathLike[str]

_PAUSE_MODES = ("abort", "wait", "keep")


class TrainingMethods:
    """Of `LLM` and `LLMEngine`."""

    def update_weights(self, weights: "Weights") -> int:
        """Replace some or all weights, and return their new version.

        `weights` is a folder, a mapping, or (name, tensor) pairs as `named_parameters()` gives
        them. A wrong name or shape raises `ValueError`, and then nothing has changed.
        """
        with _sendable(weights, as_files=self._has_worker_processes) as sent:
            version: int = self._steer("update_weights", weights=sent)
        return version

    @property
    def weight_version(self) -> int:
        """0 for the weights that were loaded, and one more after each update."""
        return self._status.weight_version

    def sleep(self, level: int = 1) -> None:
        """Give back the cache's memory. Level 2 discards the weights too, until an update."""
        self._steer("sleep", level=checks.integer("level", level, 1, 2))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """The engine runs again once "weights" and "kv_cache" are both awake."""
        self._steer("wake_up", tags=_tags(tags))

    def is_sleeping(self) -> bool:
        return bool(self._status.asleep)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Call a method of each rank's worker, such as one of `worker_extension_cls`.

        Only a name and plain data can reach another process. In this one, `method` may also be a
        function that takes the worker.
        """
        call = _call(method, timeout, args, kwargs, is_remote=self._has_worker_processes)
        return list(self._steer("collective_rpc", **call))

    if TYPE_CHECKING:

        @property
        def _status(self) -> Status: ...

        @property
        def _has_worker_processes(self) -> bool: ...

        def _steer(self, action: str, /, **arguments: Any) -> Any: ...


class AsyncTrainingMethods:
    """Of `AsyncLLMEngine`. Where nothing is said, a method is as that of `LLM`."""

    _dispatcher: "Dispatcher"

    async def update_weights(self, weights: "Weights") -> int:
        """Requests in flight go on with the new weights, from a cache that is computed again."""
        with ExitStack() as files:
            folder = await asyncio.to_thread(files.enter_context, _sendable(weights, as_files=True))
            version: int = await self._dispatcher.steer("update_weights", weights=folder)
        return version

    @property
    def weight_version(self) -> int:
        return self._dispatcher.status.weight_version

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """Run no step until `resume_generation`. New requests wait.

        Those in flight are aborted, or with "wait" finish first, or with "keep" go on afterwards.
        """
        is_waiting = checks.flag("wait_for_inflight_requests", wait_for_inflight_requests)
        clear_cache = checks.flag("clear_cache", clear_cache)
        await self._halt("wait" if is_waiting else mode, "pause", clear_cache=clear_cache)

    async def resume_generation(self) -> None:
        await self._dispatcher.steer("resume")

    async def is_paused(self) -> bool:
        return self._dispatcher.status.is_paused

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """`mode` is as in `pause_generation`. New requests wait for `wake_up`."""
        await self._halt(mode, "sleep", level=checks.integer("level", level, 1, 2))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._dispatcher.steer("wake_up", tags=_tags(tags))

    async def is_sleeping(self) -> bool:
        return bool(self._dispatcher.status.asleep)

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        call = _call(method, timeout, args, kwargs, is_remote=True)
        return list(await self._dispatcher.steer("collective_rpc", **call))

    async def _halt(self, mode: str, action: str, **arguments: Any) -> None:
        """A refusal aborts nothing."""
        dispatcher = self._dispatcher
        if checks.choice("mode", mode, _PAUSE_MODES) == "wait":
            async with dispatcher.drained():
                await dispatcher.steer(action, **arguments)
            return
        in_flight = dispatcher.streams() if mode == "abort" else ()
        await dispatcher.steer(action, **arguments)
        for stream in in_flight:
            dispatcher.abort(stream)


@contextmanager
def _sendable(weights: "Weights", *, as_files: bool) -> Iterator[object]:
    """A folder's path, or the tensors by name. Another process gets these in a temporary folder."""
    if isinstance(weights, str | os.PathLike):
        yield os.path.abspath(os.path.expanduser(checks.path("weights", weights)))
        return
    if not isinstance(weights, Iterable):
        raise checks.invalid("weights", weights, "a folder, or (name, tensor) pairs")
    import torch

    from ferrule.weights.update import by_name

    tensors = by_name(weights)
    if not as_files:
        yield tensors
        return
    with tempfile.TemporaryDirectory(prefix="ferrule-weights-") as folder:
        torch.save(tensors, os.path.join(folder, "pytorch_model.bin"))  # it takes shared tensors
        yield folder


def _tags(tags: Sequence[str] | None) -> list[str]:
    listed = SLEEP_TAGS if tags is None else checks.items("tags", tags)
    return [checks.choice("each of tags", tag, SLEEP_TAGS) for tag in listed]


def _call(
    method: object, timeout: object, args: object, kwargs: object, *, is_remote: bool
) -> dict[str, Any]:
    if not isinstance(method, str) and (is_remote or not callable(method)):
        limit = "a method's name, as no code is sent to another process (see worker_extension_cls)"
        raise checks.invalid("method", method, limit)
    if not isinstance(kwargs, Mapping | None):
        raise checks.invalid("kwargs", kwargs, "a mapping")
    return {
        "method": method,
        "timeout": None if timeout is None else checks.number("timeout", timeout, 0, 1e6),
        "args": checks.items("args", args),
        "kwargs": dict(kwargs or {}),
    }
