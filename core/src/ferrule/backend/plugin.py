"""How a package announces its backends. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass

import pluggy

API_VERSION = 2

hookimpl = pluggy.HookimplMarker("ferrule")
hookspec = pluggy.HookspecMarker("ferrule")


class Unavailable(Exception):
    """Raised by a probe when this machine cannot run the backend. The message says why."""


@dataclass(frozen=True, kw_only=True)
class BackendRecord:
    """What Ferrule knows of a backend before it imports any of its code.

    Attributes:
        name: What users pass as `device`.
        api_version: The `API_VERSION` that the backend was written for, as a literal.
        priority: `device="auto"` takes the highest usable one, and never one below zero.
        probe: Describes the hardware in one line, or raises `Unavailable`. It starts no device.
        factory: `"module:name"` of a callable from `Options` to a `Backend`, imported once chosen.
        planner: For `ferrule plan` and `ferrule explain`: `"module:name"` of a callable from
            `Options` and the device's memory in bytes to a `Backend` that needs neither the chip
            nor its library. It is given a `Setup` on the meta device, whose tensors have no data.
            The core lowers the model, runs each bucket's step uncompiled, and asks `Memory` only
            for `planned_reserve_bytes`. With no planner, the declarations, buckets and sizes are
            `factory`'s, and the steps are portable.
        ray_resource: The Ray resource of which each worker takes one, such as "GPU". None refuses
            Ray.
    """

    name: str
    api_version: int
    priority: int
    probe: Callable[[], str]
    factory: str
    planner: str | None = None
    ray_resource: str | None = None


@hookspec
def ferrule_backends() -> list[BackendRecord]:
    """The backends of one package, whose entry point in `ferrule.backends` names this module."""
    raise NotImplementedError
