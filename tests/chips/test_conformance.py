import pytest

from ferrule.conformance import CHECKS, Target, Unsupported

PARTS = ("attention/", "sampler/", "memory/")
QUICK = {
    "hpu-lazy": (*PARTS, "lower/unknown/rotary", "lower/experts/softmax", "model/llama/bfloat16"),
    "xla": (*PARTS, "buffers/", "recurrent/", "lower/experts/", "model/qwen2/float32"),
}


def case(check):
    chips = [chip for chip, names in QUICK.items() if check.name.startswith(names)]
    if "large" in check.name:
        chips = [chip for chip in chips if chip == "xla"]
    marks = [pytest.mark.xdist_group(f"chips-{check.group}"), pytest.mark.quick(*chips)]
    return pytest.param(check, id=check.name, marks=marks)


@pytest.fixture(scope="module")
def target(chip):
    with Target(chip.device) as target:
        yield target


@pytest.mark.parametrize("check", [case(check) for check in CHECKS])
def test_conformance(target, check):
    try:
        check.run(target)
    except Unsupported as reason:
        pytest.skip(str(reason))
