"""Several chips, each with a process of its own."""

import os

import torch
from torch import Tensor

from ferrule.backend import Collectives, Placement

from .chips import take_chip
from .runtime import IS_TPU, pjrt, torch_xla, xla_model


def bind(place: Placement) -> None:
    """Chips that share layers join in one runtime, which spans a whole slice. Others run alone."""
    if place.tensor_size == 1:
        if IS_TPU and place.device_index is not None:
            take_chip(place.device_index)
            os.environ["TPU_PROCESS_BOUNDS"] = os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"] = "1,1,1"
        return
    if not IS_TPU:
        raise ValueError(
            "XLA on the processor has no collectives between processes, so tensor_parallel_size "
            "must be 1; use pipeline_parallel_size, or another device"
        )
    if not os.environ.get("TPU_CHIPS_PER_HOST_BOUNDS"):
        raise ValueError(
            "tensor parallelism needs the layout of this host's chips, and Ferrule asks no "
            "metadata server; set TPU_CHIPS_PER_HOST_BOUNDS, such as 2,2,1"
        )
    os.environ.setdefault("TPU_HOST_BOUNDS", "1,1,1")
    os.environ.setdefault("TPU_WORKER_ID", "0")
    take_chip(place.device_index or 0)
    pjrt.initialize_multiprocess(place.device_index or 0, place.num_local_workers)
    if (num_chips := torch_xla.runtime.world_size()) != place.tensor_size:
        raise ValueError(
            f"tensor_parallel_size={place.tensor_size} is not the slice's {num_chips} chips; "
            "use all of them, with no pipeline or replicas, or set it to 1"
        )


class XlaCollectives(Collectives):
    """Sums are ops of the program. Stages hand over through the host, between programs."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return xla_model.all_reduce(xla_model.REDUCE_SUM, x)

    def all_gather(self, x: Tensor) -> Tensor:
        """As a sum, since the runtime numbers the chips in an order of its own."""
        place, nothing = self.setup.options.placement, torch.zeros_like(x)
        parts = [x if rank == place.tensor_rank else nothing for rank in range(place.tensor_size)]
        return self.all_reduce(torch.stack(parts))

    def send(self, buffer: Tensor, num_rows: int) -> None:
        super().send(buffer[:num_rows].cpu(), num_rows)

    def receive(self, buffer: Tensor, num_rows: int) -> None:
        x = buffer[:num_rows]
        super().receive(received := torch.empty(x.shape, dtype=x.dtype), num_rows)
        x.copy_(received)
        torch_xla.sync()
