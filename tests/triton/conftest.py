"""These tests run the kernels on the GPU with `--device cuda`, and otherwise in the interpreter."""

import pytest

pytest.importorskip("triton")


def pytest_itemcollected(item):
    if "target" in item.fixturenames and not item.get_closest_marker("slow"):
        item.add_marker("on_device")


@pytest.fixture
def target(request):
    from ferrule.conformance import Target
    from tests.triton.stand_ins import installed

    if "cuda" in (request.config.getoption("--device") or []):
        with Target("cuda") as target:
            yield target
    else:
        with installed("Interpreted") as name, Target(name) as target:
            yield target


@pytest.fixture
def backend(target):
    from ferrule.conformance.target import open_backend

    return open_backend(target)


@pytest.fixture(params=["float16", "bfloat16", "float32"])
def dtype(request, backend):
    import torch

    if getattr(torch, request.param) not in backend.dtypes:
        pytest.skip("Triton's interpreter computes bfloat16 wrongly; pass --device cuda")
    return request.param


@pytest.fixture
def randn(backend):
    import torch

    generator = torch.Generator().manual_seed(0)

    def randn(*shape, dtype, scale=1.0):
        values = scale * torch.randn(shape, generator=generator)
        return values.to(backend.device, getattr(torch, dtype))

    return randn
