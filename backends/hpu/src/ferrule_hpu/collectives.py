"""hccl. In lazy mode a collective is launched between two graphs, and an HPU graph replays it."""

from torch import Tensor

from ferrule.backend import Collectives, Setup

from .bridge import Bridge


class Hccl(Collectives):
    process_group = "hccl"

    def __init__(self, setup: Setup, bridge: Bridge) -> None:
        bridge.register_hccl()
        super().__init__(setup)
        self._bridge = bridge

    def all_reduce(self, x: Tensor) -> Tensor:
        self._bridge.mark_step()
        return super().all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        self._bridge.mark_step()
        return super().all_gather(x)
