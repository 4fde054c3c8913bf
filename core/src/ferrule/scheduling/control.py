"""What a trainer does to an engine between steps: pause it, change its weights, put it to sleep."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

from ferrule.worker.protocol import ControlledExecutor

from .engine import Engine
from .interface import AnyEngine

SLEEP_TAGS = ("weights", "kv_cache")
_NO_TIMEOUT = 1e6

Method = str | Callable[..., Any]


class EngineNotReadyError(RuntimeError):
    """The engine lives, but sleeps or lacks some of its weights."""


@dataclass(frozen=True, slots=True)
class Status:
    weight_version: int = 0
    is_paused: bool = False
    asleep: frozenset[str] = frozenset()
    """Those of `SLEEP_TAGS` that have not been woken."""
    has_weights: bool = True

    @property
    def hindrance(self) -> str | None:
        """Why no step can run, and the way out."""
        if self.asleep:
            return "the engine is asleep; call wake_up()"
        if not self.has_weights:
            return (
                "the engine lacks some of its weights, after sleep(level=2) or an update that was "
                "cut off; give it them with update_weights"
            )
        return "the engine is paused; call resume_generation()" if self.is_paused else None

    def check(self) -> None:
        """Raise if no step can run, for another reason than a pause."""
        if self.asleep or not self.has_weights:
            raise EngineNotReadyError(self.hindrance)


class Steerable(Protocol):
    """One engine, or replicas that act as one."""

    def hold(self, is_held: bool, weight_version: int) -> None:
        """While it is held no step runs. Later ones are of that version."""

    def restart(self) -> None: ...

    def call(
        self, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any], timeout: float | None
    ) -> list[Any]:
        """Leave the devices idle, and give each worker's result."""


class _OneEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def hold(self, is_held: bool, weight_version: int) -> None:
        self._engine.is_held = is_held

    def restart(self) -> None:
        self._engine.restart()

    def call(
        self, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any], timeout: float | None
    ) -> list[Any]:
        self._engine.preempt_all()
        return cast(ControlledExecutor, self._engine.executor).call(method, args, kwargs, timeout)


class Control:
    """Each method first has the engine stand still. Unfinished requests wait, and are never lost.

    What a call did to the weights is learnt from the ranks afterwards, however it ended. So a
    worker extension's updates count too.
    """

    def __init__(self, engine: AnyEngine) -> None:
        self.status = Status()
        self._any_engine = engine
        self._is_changed = False  # since the last whole version

    @property
    def is_holding(self) -> bool:
        """Whether `step` would do nothing, and not even wait."""
        return isinstance(self._any_engine, Engine) and self._any_engine.is_held

    def update_weights(self, weights: object, load_format: str = "auto") -> int:
        """No rank writes before all have checked. Returns the new version."""
        self._call("stage_weights", weights, load_format)
        self.collective_rpc("commit_weights")
        return self.status.weight_version

    def collective_rpc(
        self,
        method: Method,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        self._hold(has_weights=False)
        try:
            return self._engine.call(method, args, kwargs or {}, timeout)
        finally:
            self._settle()

    def transfer(self, method: str, args: Sequence[Any]) -> None:
        """A part of a trainer's broadcast update. If it fails on one rank, all give the update up.

        The workers time their own waits, however long the whole takes.
        """
        try:
            self.collective_rpc(method, _NO_TIMEOUT, args)
        except Exception:
            self.collective_rpc("abandon_transfer")
            raise

    def pause(self, clear_cache: bool) -> None:
        self._hold(is_paused=True)
        if clear_cache:
            self._engine.restart()

    def resume(self) -> None:
        self.status = replace(self.status, is_paused=False)
        self._settle()

    def sleep(self, level: int) -> None:
        self._call("check_sleep", level)
        self._engine.restart()
        self.status = replace(self.status, asleep=frozenset(SLEEP_TAGS))
        self.collective_rpc("sleep", args=[level])

    def wake_up(self, tags: Sequence[str]) -> None:
        self.status = replace(self.status, asleep=self.status.asleep.difference(tags))
        self._settle()

    def obey(self, order: str, args: Sequence[Any]) -> Any:
        """In a replica: a method of `Steerable`, for the `Control` in front of all replicas."""
        return getattr(self._engine, order)(*args)

    @property
    def _engine(self) -> Steerable:
        if (engine := self._any_engine).info.pooling:
            raise ValueError(
                "a pooling model has no weight updates, pausing, sleep or collective_rpc; start "
                "a new engine"
            )
        return _OneEngine(engine) if isinstance(engine, Engine) else cast(Steerable, engine)

    def _hold(self, **changes: Any) -> None:
        engine, self.status = self._engine, replace(self.status, **changes)
        engine.hold(True, self.status.weight_version)

    def _call(self, method: str, *args: Any) -> list[Any]:
        return self._engine.call(method, args, {}, None)

    def _settle(self) -> None:
        """If this is cut off, the engine stays held."""
        engine = self._engine
        self._hold(has_weights=False)
        changes, wholes = zip(*self._call("weights_condition"), strict=True)
        if any(changes):
            self._is_changed = True
            engine.restart()
            if all(wholes) and not all(changes):  # the ranks no longer hold one model
                self._call("discard_weights")
                wholes = (False,)
            self._call("acknowledge_change")
        if not all(wholes):
            return
        may_run = not (self.status.is_paused or self.status.asleep)
        if may_run and not all(self._call("has_runner")):
            engine.restart()  # the cache went with the runner, whoever dropped that
            self._call("get_ready")
        version, self._is_changed = self.status.weight_version + self._is_changed, False
        self.status = replace(self.status, weight_version=version, has_weights=True)
        engine.hold(not may_run, version)
