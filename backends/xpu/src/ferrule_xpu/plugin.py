"""Finding a usable GPU. Counting devices makes no context, and IPEX is never imported here."""

from ferrule.backend import BackendRecord, Unavailable, hookimpl


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="xpu",
            api_version=2,
            priority=50,
            probe=_probe,
            factory="ferrule_xpu.choice:create",
            planner="ferrule_xpu.choice:planned",
            ray_resource="GPU",
        )
    ]


def _probe() -> str:
    import torch

    if not torch.version.xpu:
        raise Unavailable(f"torch {torch.__version__} is not built for Intel GPUs (+xpu)")
    if not (count := torch.xpu.device_count()):
        raise Unavailable("no Intel GPU is visible; check the driver and ZE_AFFINITY_MASK")
    return f"{count} Intel GPU{'s' * (count > 1)}"
