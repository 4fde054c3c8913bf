"""What the workers of one model settle together at start-up."""

from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from ferrule.backend import Buckets, Placement, Shape
from ferrule.backend.buffers import HOST

from .protocol import LAUNCHED

# Loading and compiling take as long as they take. Whoever started the ranks notices a dead one.
_PATIENCE = timedelta(days=1)


class Peers:
    """The `count` processes that hold one model with this one. The whole world must make one."""

    def __init__(self, count: int, timeout: timedelta) -> None:
        self._count = count
        if count > 1:
            self._group, _ = dist.new_subgroups(count, timeout=timeout, backend="gloo")

    def gather(self, values: list[int]) -> list[list[int]]:
        """As tensors: `all_gather_object` would unpickle what comes from the network."""
        if self._count == 1:
            return [values]
        own = torch.tensor(values, device=HOST)
        gathered = own.new_empty((self._count, len(values)))
        dist.all_gather(list(gathered), own, group=self._group)
        return gathered.tolist()


class Ranks:
    """The connections last as long as the process, so a rank's error is not also its peers'."""

    def __init__(self, placement: Placement, rendezvous: str | None) -> None:
        if rendezvous == LAUNCHED:
            if not dist.is_initialized():  # a trainer has its own world, which may be larger
                dist.init_process_group("gloo", timeout=_PATIENCE)
        elif placement.world_size > 1:
            assert rendezvous
            dist.init_process_group(
                "gloo",
                store=_store(rendezvous, placement),
                timeout=_PATIENCE,
                world_size=placement.world_size,
                rank=placement.rank,
            )
        self._gather = Peers(placement.world_size, _PATIENCE).gather

    def fewest(self, count: int) -> int:
        return min(each for (each,) in self._gather([count]))

    def common(self, buckets: Buckets) -> Buckets:
        most = -self.fewest(-len(buckets.shapes))
        if not most:
            return buckets
        width, filler = len(Shape._fields), Shape(0, 0, 0, 0, 0)
        own = [*buckets.shapes, *[filler] * (most - len(buckets.shapes))]
        offers = [
            {Shape(*sizes[start : start + width]) for start in range(0, len(sizes), width)}
            for sizes in self._gather([size for shape in own for size in shape])
        ]
        return Buckets(set.intersection(*offers) - {filler}, eager=buckets.eager)


def _store(rendezvous: str, placement: Placement) -> "dist.Store":  # not in every build of torch
    """`file://PATH`, or `tcp://HOST:PORT#FD`, where rank 0 has inherited the listening socket.

    Left to itself, torch would listen on every interface.
    """
    url = urlsplit(rendezvous)
    if url.scheme == "file":
        store = dist.FileStore(url.path, placement.world_size)
        store.set_timeout(_PATIENCE)
        return store
    assert url.hostname
    assert url.port
    is_host = placement.rank == 0
    listener = int(url.fragment) if is_host and url.fragment else None
    return dist.TCPStore(
        url.hostname, url.port, placement.world_size, is_host, _PATIENCE, master_listen_fd=listener
    )
