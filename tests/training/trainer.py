"""A trainer's side of the broadcasts, over gloo."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK, PATIENCE = "127.0.0.1", timedelta(seconds=120)


def open_store(world_size):
    """On loopback alone, and with the server that vLLM's sender uses."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach(), "use_libuv": False}
    return dist.TCPStore(LOOPBACK, port, world_size, True, PATIENCE, **options)


def gloo_group(store, rank, world_size):
    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._devices = PATIENCE, [dist.ProcessGroupGloo.create_device(LOOPBACK)]
    return dist.ProcessGroupGloo(store, rank, world_size, options)


def listing(tensors):
    return {
        "names": list(tensors),
        "dtype_names": [str(x.dtype).removeprefix("torch.") for x in tensors.values()],
        "shapes": [list(x.shape) for x in tensors.values()],
    }


def buffers(tensors, packing="none", size=0):
    """Each broadcast's bytes."""
    parts = [x.contiguous().view(-1).view(torch.uint8) for x in tensors.values()]
    if packing == "none":
        return parts
    if packing == "whole":
        groups = [[]]
        for part in parts:
            groups += [[]] * (sum(map(len, groups[-1])) > size)
            groups[-1].append(part)
        return [torch.cat(group) for group in groups]
    padded = [torch.cat([x, x.new_zeros(-len(x) % 16)]) for x in parts]
    is_data = [torch.arange(len(x)) < len(part) for x, part in zip(padded, parts, strict=True)]
    cuts = (torch.cat(each).split(size // 16 * 16) for each in (padded, is_data))
    return [cut[: used.nonzero().max() + 1] for cut, used in zip(*cuts, strict=True)]


class Trainer:
    def __init__(self, server, packed_size=None):
        self.server, size = server, server.get("/get_world_size").json()["world_size"] + 1
        self.store, self.packing = open_store(size), ("split", packed_size) if packed_size else ()
        info = {"master_address": LOOPBACK, "master_port": self.store.port}
        info |= {"rank_offset": 1, "world_size": size}
        if packed_size:
            info |= {"packed": True, "packed_buffer_size_bytes": packed_size}
        reply = self.begin("/init_weight_transfer_engine", {"init_info": info})
        self.group = gloo_group(self.store, 0, size)
        assert reply.result().status == 200

    def begin(self, path, body):
        threads = ThreadPoolExecutor(1)
        reply = threads.submit(self.server.post, path, body)
        threads.shutdown(wait=False)
        return reply

    def send(self, tensors, info=None, packing=None):
        body = {"update_info": listing(tensors) if info is None else info}
        reply = self.begin("/update_weights", body)
        for buffer in buffers(tensors, *packing or self.packing):
            self.group.broadcast(buffer, 0).wait()
        return reply.result()

    def update(self, *parts, **options):
        """The new version."""
        assert self.server.post("/start_weight_update", {}).status == 200
        for tensors in parts:
            assert (reply := self.send(tensors, **options)).status == 200, reply.text
        return self.server.post("/finish_weight_update", {}).json()["weight_version"]

    def die(self):
        del self.group, self.store
