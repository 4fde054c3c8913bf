"""One suite for every backend. It needs only a device name: no network, weights or test runner.

test_conformance = pytest_suite("mychip")    # in a pytest file

with Target("mychip") as target:             # anywhere else
    for check in CHECKS:
        check.run(target)
"""

from .check import Check
from .suite import CHECKS, pytest_suite
from .target import Target, Unsupported

__all__ = ["CHECKS", "Check", "Target", "Unsupported", "pytest_suite"]
