"""What the ranks of one model say to each other."""

from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from .setup import Setup


class Collectives:
    """The default is torch.distributed, whose world the core has joined by now.

    `all_reduce` and `all_gather` run inside programs, among the ranks of one pipeline stage.
    `send` and `receive` run between programs.

    Attributes:
        process_group: The name of the torch.distributed backend that carries this device's tensors.
        sums_in_rank_order: Otherwise only with `deterministic`. A library's own order may depend on
            the batch.
    """

    process_group: str = "gloo"
    sums_in_rank_order: bool = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        place = setup.options.placement
        ranks = torch.arange(place.world_size).view(place.num_stages, place.tensor_size)
        self.tensor_group = self._join(ranks)[place.stage]
        # A group for each pair of neighbours, so that a send never queues behind a receive.
        pairs = [self._join(ranks[stage - 1 : stage + 1].T) for stage in range(1, len(ranks))]
        self._links = [groups[place.tensor_rank] for groups in pairs]

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of the ranks' `x`, the same on each. It may overwrite `x`."""
        if self.sums_in_rank_order or self.setup.options.deterministic:
            return reduce(torch.add, self.all_gather(x).float()).to(x.dtype)
        x = x.contiguous()
        dist.all_reduce(x, group=self.tensor_group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[tensor_size, *x.shape]"""
        gathered = x.new_empty((self.setup.options.placement.tensor_size, *x.shape))
        dist.all_gather(list(gathered), x.contiguous(), group=self.tensor_group)
        return gathered

    def send(self, buffer: Tensor, num_rows: int) -> None:
        """Its first rows, to this rank's peer in the next stage."""
        link = self._links[self.setup.options.placement.stage]
        dist.send(buffer[:num_rows], group=link, group_dst=1)

    def receive(self, buffer: Tensor, num_rows: int) -> None:
        """Fill its first rows from this rank's peer in the stage before."""
        link = self._links[self.setup.options.placement.stage - 1]
        dist.recv(buffer[:num_rows], group=link, group_src=0)

    def _join(self, rows: Tensor) -> list[dist.ProcessGroup]:
        """Every process takes part in making every group, and the world may hold several models."""
        size = self.setup.options.placement.world_size
        groups = [
            [dist.new_group(ranks, backend=self.process_group) for ranks in (first + rows).tolist()]
            for first in range(0, dist.get_world_size(), size)
        ]
        return groups[dist.get_rank() // size]
