"""The conformance suite under XLA. Each engine takes minutes to compile, so one is the default."""

import pytest

from ferrule.conformance import CHECKS, Target, Unsupported

QUICK = ("attention/", "sampler/", "memory/", "model/qwen2/float32")


@pytest.fixture(scope="module")
def target(runtime):
    with Target("xla") as target:
        yield target


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(c, id=c.name, marks=[] if c.name.startswith(QUICK) else pytest.mark.slow)
        for c in CHECKS
    ],
)
def test_conformance(target, check):
    try:
        check.run(target)
    except Unsupported as reason:
        pytest.skip(str(reason))
