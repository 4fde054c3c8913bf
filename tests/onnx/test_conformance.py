import pytest

from ferrule.conformance import pytest_suite
from ferrule_onnx import backend

pytestmark = pytest.mark.slow

test_conformance = pytest_suite("onnx")


@pytest.fixture(scope="module", autouse=True)
def _build_each_key_once():
    """That saves minutes, and a key that stood for two computations would fail a check."""
    built, build = {}, backend.to_onnx

    def once(step):
        if step.key not in built:
            built[step.key] = build(step)
        return built[step.key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "to_onnx", once)
        yield
