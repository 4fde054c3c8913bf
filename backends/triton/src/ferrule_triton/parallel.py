"""One rank among several: which card it takes, and how it reaches the others."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ferrule.backend import Collectives, Options, Setup

FEATURES = frozenset({"images", "bidirectional_images", "parallel"})
OPTION_NAMES = frozenset({"process_group"})

_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its later name


class DeviceBinding:
    """Making one binds this thread to its card, so it comes before all else on the device."""

    def __init__(self, options: Options, gpu: Any, library: str, visibility: str) -> None:
        """`gpu` is torch's module for the device, and `visibility` the variable that hides some."""
        self._group = options.backend_options.get("process_group", library)
        if self._group not in (library, "gloo"):
            raise ValueError(
                f"backend_options: process_group={self._group!r} must be {library!r} or 'gloo'"
            )
        place, self.num_sharers = options.placement, 1
        if (index := place.device_index) is None:
            return
        count = gpu.device_count()
        if self._group == "gloo":
            index %= count
            self.num_sharers = max(len(range(index, place.num_local_workers, count)), 1)
        elif index >= count:
            raise ValueError(
                f"this worker needs GPU {index}, counting from 0, and can see only {count}; lower "
                f"the parallel sizes or check {visibility}, or let workers share a card, slowly, "
                "with backend_options={'process_group': 'gloo'}"
            )
        gpu.set_device(index)

    def settled(self, setup: Setup) -> Setup:
        """A graph cannot hold a sum that goes through the host."""
        if self._group == "gloo" and setup.options.placement.tensor_size > 1:
            return replace(setup, options=replace(setup.options, enforce_eager=True))
        return setup

    def collectives(self, setup: Setup) -> Collectives:
        if self._group == "gloo":
            return HostCollectives(setup)
        if not dist.is_backend_available(self._group):
            raise RuntimeError(
                f"torch {torch.__version__} was built without {self._group}; install a build that "
                "has it, or pass backend_options={'process_group': 'gloo'}"
            )
        return DeviceCollectives(setup, self._group)


class DeviceCollectives(Collectives):
    """On the vendor's library, in the stream's order, so that a graph can capture them."""

    def __init__(self, setup: Setup, process_group: str) -> None:
        self.process_group = process_group
        super().__init__(setup)
        # A communicator is made on first use. That must be before captures and the memory profile.
        place, word = setup.options.placement, torch.zeros(1, device=setup.device)
        self.all_gather(self.all_reduce(word))
        if place.stage > 0:
            self.receive(word, 1)
        if place.stage < place.num_stages - 1:
            self.send(word, 1)
        word.cpu()

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty((self.setup.options.placement.tensor_size, *x.shape))
        _gather_into(gathered.view(-1), x.contiguous().view(-1), self.tensor_group)
        return gathered


class HostCollectives(Collectives):
    """Through the host's memory, which lets ranks share a card. Each call waits for the device."""

    sums_in_rank_order = True

    def all_gather(self, x: Tensor) -> Tensor:
        return super().all_gather(x.cpu()).to(x.device)

    def send(self, buffer: Tensor, num_rows: int) -> None:
        super().send(buffer[:num_rows].cpu(), num_rows)

    def receive(self, buffer: Tensor, num_rows: int) -> None:
        super().receive(staged := torch.empty_like(buffer[:num_rows], device="cpu"), num_rows)
        buffer[:num_rows].copy_(staged)
