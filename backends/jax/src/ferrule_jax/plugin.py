from importlib.util import find_spec

from ferrule.backend import BackendRecord, Unavailable, hookimpl


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    factory = "ferrule_jax.backend:JaxBackend"
    return [BackendRecord(name="jax", api_version=2, priority=-1, probe=probe, factory=factory)]


def probe() -> str:
    if not find_spec("jax"):
        raise Unavailable("JAX is missing; install jax, or for a TPU ferrule-jax[tpu]")
    return "JAX's first device, which JAX_PLATFORMS chooses"
