from importlib.util import find_spec

from ferrule.backend import BackendRecord, Unavailable, hookimpl


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    factory = "ferrule_onnx.backend:OnnxBackend"
    return [BackendRecord(name="onnx", api_version=2, priority=-1, probe=probe, factory=factory)]


def probe() -> str:
    if not find_spec("onnxruntime"):
        raise Unavailable("ONNX Runtime is missing; install onnxruntime, or your chip's build")
    return "ONNX Runtime, on the execution provider that backend_options names"
