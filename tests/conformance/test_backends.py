from contextlib import suppress

import pytest

from ferrule.conformance import Target, Unsupported, pytest_suite
from ferrule.conformance.lowering_checks import random_check

pytestmark = pytest.mark.devices("static", "cpu")

test_conformance = pytest_suite()


@pytest.mark.slow
def test_many_more_random_graphs(device):
    with Target(device) as target:
        for seed in range(100, 300):
            with suppress(Unsupported):
                random_check(seed).run(target)
