"""The backend's own code, tiles and graphs on an NVIDIA card, to catch what compiling cannot.

Only the architecture's name is false, and the options that Triton takes for AMD alone are left out.
"""

import pytest

from ferrule.conformance import CHECKS, Target
from ferrule_rocm import backend, launch, plugin
from tests.rocm.long_heads import assert_attends_rightly
from tests.support.fake_gpu import offer

pytestmark = pytest.mark.gpu

CASES = [
    ("gfx942", "model/llama/bfloat16/"),
    ("gfx942", "deterministic/gpt_neox/float16/"),
    ("gfx942", "attention/seven-heads-to-one-of-128"),
    ("gfx942", "memory/"),
    ("gfx942", "lifecycle/"),
    ("gfx1100", "model/qwen2/float16/"),
    ("gfx1100", "model/gpt_neox/float32/"),
    ("gfx1100", "attention/seven-heads-to-one-of-128"),
]


@pytest.fixture(autouse=True)
def disguised(monkeypatch, arch):
    offer(monkeypatch, plugin)
    real = backend.current_gpu()
    monkeypatch.setattr(backend, "current_gpu", lambda: real._replace(arch=arch))
    monkeypatch.setattr(launch, "compiler_options", lambda arch: {})


@pytest.mark.parametrize(("arch", "path"), CASES)
def test_conformance(path):
    checks = [check for check in CHECKS if check.name.startswith(path)]
    assert checks
    with Target("rocm") as target:
        for check in checks:
            check.run(target)


@pytest.mark.parametrize(("head_dim", "dtype"), [(256, "bfloat16"), (144, "float32")])
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_long_heads(head_dim, dtype):
    assert_attends_rightly(head_dim, dtype)
