"""Naming `Rank` as `worker_extension_cls` has a rank's own process overlap its steps."""

import pytest

from tests.speculation.guessing import overlap_on_the_cpu

overlap_on_the_cpu(pytest.MonkeyPatch())


class Rank:
    pass
