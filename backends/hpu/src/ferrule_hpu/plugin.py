from importlib.util import find_spec

from ferrule.backend import BackendRecord, Unavailable, hookimpl


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="hpu",
            api_version=2,
            priority=90,
            probe=_probe,
            factory="ferrule_hpu.backend:HpuBackend",
            planner="ferrule_hpu.planning:plan",
            ray_resource="HPU",
        )
    ]


def _probe() -> str:
    if find_spec("habana_frameworks") is None:
        raise Unavailable(
            "Gaudi's PyTorch bridge (habana_frameworks) is not installed; Intel's installer has it"
        )

    from .bridge import Bridge

    bridge = Bridge()
    if not (count := bridge.count_cards()):
        raise Unavailable("no Gaudi card is visible; try hl-smi, and check HABANA_VISIBLE_MODULES")
    mode = "lazy" if bridge.is_lazy else "eager"
    return f"{count} Gaudi card{'s' * (count > 1)}, {mode} mode"
