import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from ferrule.conformance import pytest_suite
from ferrule_jax import backend

pytestmark = pytest.mark.slow

test_conformance = pytest_suite("jax")


@pytest.fixture(scope="module", autouse=True)
def _compile_each_key_once(tmp_path_factory):
    """That saves minutes, and a key that stood for two computations would fail a check."""
    built, build = {}, backend.to_stablehlo

    def once(step):
        if step.key not in built:
            built[step.key] = build(step)
        return built[step.key]

    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("executables")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "to_stablehlo", once)
        yield
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
