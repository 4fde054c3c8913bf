"""The conformance suite on the stand-in. CI has the parts and one engine, in lazy mode."""

import pytest

from ferrule.conformance import CHECKS, Target, Unsupported

QUICK = ("attention/", "sampler/", "memory/", "lower/unknown/rotary", "model/llama/bfloat16")


def cases(mode):
    for check in CHECKS:
        is_quick = mode == "lazy" and check.name.startswith(QUICK) and "large" not in check.name
        marks = [
            pytest.mark.xdist_group(f"hpu-{check.group}"),
            *[pytest.mark.slow] * (not is_quick),
        ]
        yield pytest.param(mode, check, id=f"{mode}-{check.name}", marks=marks)


@pytest.fixture(scope="module")
def target(shared_gaudi):
    with Target("hpu") as target:
        yield target


@pytest.mark.parametrize(
    ("shared_gaudi", "check"),
    [*cases("lazy"), *cases("eager")],
    indirect=["shared_gaudi"],
)
def test_conformance(target, check):
    try:
        check.run(target)
    except Unsupported as reason:
        pytest.skip(str(reason))
