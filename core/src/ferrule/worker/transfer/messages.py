"""What the workers are told of a trainer's broadcasts: plain data, with no torch."""

from typing import Literal, NamedTuple

Packing = Literal["none", "whole", "split"]
"""A broadcast for each tensor; buffers of whole tensors; or a stream that is cut into buffers."""


class Meeting(NamedTuple):
    """Where the trainer's `TCPStore` listens. The engine's ranks count from `rank_offset`.

    Attributes:
        timeout: Seconds for joining, and later for each broadcast.
    """

    backend: Literal["nccl", "gloo"]
    host: str
    port: int
    rank_offset: int
    world_size: int
    timeout: float


class Manifest(NamedTuple):
    """The tensors that the rank `source` is about to broadcast, in order."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]
    source: int
    packing: Packing
    buffer_bytes: int
