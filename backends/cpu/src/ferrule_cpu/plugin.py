from ferrule.backend import BackendRecord, Unavailable, hookimpl


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="cpu",
            api_version=2,
            priority=0,
            probe=_probe,
            factory="ferrule_cpu.backend:CpuBackend",
            planner="ferrule_cpu.planning:PlannedBackend",
            ray_resource="CPU",
        )
    ]


def _probe() -> str:
    from . import host

    try:
        isa, num_threads = host.instruction_set(), host.num_threads()
    except ValueError as error:
        raise Unavailable(str(error)) from error
    return f"{host.cpu_name()}, {num_threads} thread{'s' * (num_threads > 1)}, {isa} kernels"
