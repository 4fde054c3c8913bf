from ferrule.backend import BackendRecord, hookimpl


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="static",
            api_version=2,
            priority=-1,
            probe=lambda: "fixed shapes on CPU tensors, for tests",
            factory="ferrule_static.backend:StaticBackend",
            ray_resource="CPU",
        )
    ]
