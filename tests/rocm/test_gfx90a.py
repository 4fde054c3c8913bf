import pytest

from tests.rocm.configurations import suite

pytestmark = pytest.mark.slow  # it has gfx942's tiles

TestKernels = suite("gfx90a")
