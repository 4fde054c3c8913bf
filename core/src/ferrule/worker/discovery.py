"""Finding the installed backends, and choosing one."""

import logging
import pkgutil
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

import pluggy

from ferrule.backend import plugin
from ferrule.backend.plugin import API_VERSION, BackendRecord, Unavailable
from ferrule.backend.setup import Options

if TYPE_CHECKING:
    from ferrule.backend import Backend

logger = logging.getLogger(__name__)

HOW_TO_INSTALL = (
    "install one from Ferrule's repository: `pip install ./backends/cpu` for any processor, "
    "`./backends/cuda` for an NVIDIA GPU, or `./backends/NAME` for hpu, rocm, xla, xpu, onnx or jax"
)


@dataclass(frozen=True)
class Candidate:
    name: str
    reason: str
    """The hardware that it found, or why it cannot be used."""
    record: BackendRecord | None = None
    """Set if it is usable."""
    is_broken: bool = False
    """It failed, as opposed to finding no hardware."""
    absent: BackendRecord | None = None
    """Set if it is sound, and only this machine cannot run it."""


def discover() -> list[Candidate]:
    """Every installed backend: the usable ones first, best first."""
    claims: dict[str, dict[str, Candidate]] = {}
    for point in entry_points(group="ferrule.backends"):
        for candidate in _load(point):
            claims.setdefault(candidate.name, {})[point.value] = candidate
    found = [_sole(name, by_module) for name, by_module in claims.items()]
    return sorted(found, key=lambda c: (not c.record, c.record and -c.record.priority, c.name))


def create_backend(device: str, options: Options) -> tuple[str, "Backend"]:
    record = usable_record(device)
    return record.name, pkgutil.resolve_name(record.factory)(options)


def usable_record(device: str) -> BackendRecord:
    return _choose(device, discover())


def find_record(device: str) -> BackendRecord:
    """As `usable_record`, but a named backend need not have its hardware."""
    candidates = discover()
    absent = (c.absent for c in candidates if c.name == device)
    return next(absent, None) or _choose(device, candidates)


def _load(point: EntryPoint) -> list[Candidate]:
    """Each entry point gets a manager of its own, so that a broken one harms no other."""
    manager = pluggy.PluginManager("ferrule")
    manager.add_hookspecs(plugin)
    try:
        manager.register(point.load())
        manager.check_pending()
        records = [record for records in manager.hook.ferrule_backends() for record in records]
        if not records:
            raise LookupError("its ferrule_backends hook is missing or lists nothing")
        return [_probe(record) for record in records]
    except (Exception, SystemExit) as error:
        return [_broken(point.name, f"{point.value} failed to load", error)]


def _sole(name: str, by_module: dict[str, Candidate]) -> Candidate:
    """Which of two packages with one name is meant cannot be known, so neither is used."""
    first, *others = sorted(by_module)
    if not others:
        return by_module[first]
    reason = f"both {first} and {others[0]} claim that name; uninstall one of their packages"
    return Candidate(name, reason, is_broken=True)


def _probe(record: BackendRecord) -> Candidate:
    if record.api_version != API_VERSION:
        way_out = "upgrade Ferrule"
        if record.api_version < API_VERSION:
            way_out = (
                f"upgrade its package, or port it by 'Backend API {API_VERSION}' in CHANGELOG.md"
            )
        reason = (
            f"it is written for backend API {record.api_version} and this Ferrule has "
            f"{API_VERSION}; {way_out}"
        )
        return Candidate(record.name, reason, is_broken=True)
    try:
        return Candidate(record.name, record.probe(), record)
    except Unavailable as error:
        return Candidate(record.name, str(error), absent=record)
    except (Exception, SystemExit) as error:
        return _broken(record.name, "its probe failed", error)


def _broken(name: str, what: str, error: BaseException) -> Candidate:
    logger.debug("Backend %s: %s", name, what, exc_info=error)
    return Candidate(name, f"{what}: {type(error).__name__}: {error}", is_broken=True)


def _choose(device: str, candidates: list[Candidate]) -> BackendRecord:
    if not candidates:
        raise RuntimeError(f"no backend is installed; {HOW_TO_INSTALL}")
    if device != "auto":
        named = next((c for c in candidates if c.name == device), None)
        if named is None:
            names = ", ".join(c.name for c in candidates)
            raise ValueError(
                f"device={device!r} is not among the installed backends ({names}); "
                f"pass one of them or 'auto', or {HOW_TO_INSTALL}"
            )
        if named.record is None:
            raise RuntimeError(f"device={device!r} cannot be used: {named.reason}")
        return named.record

    best = candidates[0].record
    if best is None or best.priority < 0:
        reasons = "; ".join(
            f"{c.name}: {'only used when named' if c.record else c.reason}" for c in candidates
        )
        raise RuntimeError(f"no installed backend can be used ({reasons}); {HOW_TO_INSTALL}")
    for other in candidates[1:]:
        if other.is_broken:
            logger.warning(
                "Backend %s IS BROKEN, so %s is used: %s", other.name, best.name, other.reason
            )
        else:
            reason = "it has a lower priority" if other.record else other.reason
            logger.info("Backend %s is not used: %s", other.name, reason)
    return best
