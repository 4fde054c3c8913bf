"""All the checks, and the same as one pytest function."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from . import (
    adapter_checks,
    attention_checks,
    buffer_checks,
    cacheless_checks,
    engine_checks,
    host_cache_checks,
    lowering_checks,
    memory_checks,
    recurrent_checks,
    sampler_checks,
)
from .check import Check
from .target import Target, Unsupported

CHECKS: tuple[Check, ...] = (
    *buffer_checks.checks(),
    *attention_checks.checks(),
    *recurrent_checks.checks(),
    *sampler_checks.checks(),
    *memory_checks.checks(),
    *lowering_checks.checks(),
    *cacheless_checks.checks(),
    *engine_checks.checks(),
    *adapter_checks.checks(),
    *host_cache_checks.checks(),
)
"""The parts come before whole models, so that the first failure is the nearest to the fault."""


def pytest_suite(*devices: str) -> Callable[..., None]:
    """A test of every check on each device. With none named, it asks for a `device` fixture."""
    import pytest

    targets: dict[str, Target] = {}

    def as_param(check: Check) -> Any:
        marks = [pytest.mark.xdist_group(check.group)] if find_spec("xdist") else []
        return pytest.param(check, id=check.name, marks=marks)

    def close() -> None:
        while targets:
            targets.popitem()[1].close()

    def test(device: str, check: Check, request: pytest.FixtureRequest) -> None:
        if device not in targets:
            close()
            targets[device] = Target(device)
            request.node.parent.addfinalizer(close)
        try:
            check.run(targets[device])
        except Unsupported as reason:
            pytest.skip(str(reason))

    if devices:
        test = pytest.mark.parametrize("device", devices)(test)
    return pytest.mark.parametrize("check", [as_param(check) for check in CHECKS])(test)
