"""What the workers of one model settle together at start-up."""

from datetime import timedelta

import torch.distributed as dist

from ferrule.backend import Buckets, Placement, Shape

# Loading and compiling take as long as they take. Whoever started the ranks notices a dead one.
_PATIENCE = timedelta(days=1)


class Ranks:
    def __init__(self, placement: Placement, rendezvous: str | None) -> None:
        self._count = placement.world_size
        if self._count > 1:
            dist.init_process_group(
                "gloo", rendezvous, _PATIENCE, world_size=self._count, rank=placement.rank
            )

    def fewest(self, count: int) -> int:
        return min(each for (each,) in self._gather([count]))

    def common(self, buckets: Buckets) -> Buckets:
        def shapes(sizes: list[int]) -> set[Shape]:
            width = len(Shape._fields)
            return {Shape(*sizes[start : start + width]) for start in range(0, len(sizes), width)}

        gathered = self._gather([size for shape in buckets.shapes for size in shape])
        return Buckets(set.intersection(*map(shapes, gathered)), eager=buckets.eager)

    def close(self) -> None:
        if self._count > 1 and dist.is_initialized():
            dist.destroy_process_group()

    def _gather(self, values: list[int]) -> list[list[int]]:
        gathered = [values] * self._count
        if self._count > 1:
            dist.all_gather_object(gathered, values)
        return gathered
