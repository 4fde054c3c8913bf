from tests.rocm.configurations import suite

TestKernels = suite("gfx1100")
