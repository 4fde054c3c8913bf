"""A trainer's updates over a group of its own, as TRL and vLLM's senders announce them."""

import asyncio
import math
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.engine_args import num_workers
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.worker.transfer.messages import Manifest, Meeting, Packing
from ferrule.worker.transfer.packing import ALIGNMENT

from .errors import ApiError

_RETRY_SECONDS = 0.05
_MAX_VALUES = 2**40
_BufferBytes = Annotated[int, Meta(ge=ALIGNMENT, le=2**40)]
_Shape = Annotated[list[Annotated[int, Meta(ge=1, le=_MAX_VALUES)]], Meta(max_length=8)]
# The integers are for buffers that the model has no use for, such as counters.
_Dtype = Literal["bfloat16", "float16", "float32", "float64", "bool", "uint8", "int32", "int64"]


class InitInfo(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    master_address: Annotated[str, Meta(pattern=r"^[\w.:%-]{1,253}$")]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, le=2**20)] = 1
    world_size: int
    packed: bool = False
    packed_buffer_size_bytes: _BufferBytes = 2**30
    # They only tune vLLM's own receiver.
    packed_num_buffers: int | None = None
    use_load_plan: bool = False
    metadata: list[Any] | None = None


class UpdateInfo(msgspec.Struct, forbid_unknown_fields=True):
    """With no names, it stands for the last one from `src`."""

    names: list[str] = []
    dtype_names: list[_Dtype] = []
    shapes: list[_Shape] = []
    src: int = 0
    # Only senders that pack whole tensors say so here.
    packed: bool = False
    packed_buffer_size_bytes: _BufferBytes = 2**30
    packed_num_buffers: int | None = None


class WeightTransfer:
    def __init__(self, engine: AsyncLLMEngine, config: dict[str, Any] | None) -> None:
        self._engine, self._given_config = engine, config
        self._joined: InitInfo | None = None
        self._manifests: dict[int, Manifest] = {}

    async def join(self, info: InitInfo) -> None:
        config, wanted = self._config, info.rank_offset + num_workers(self._engine._args)
        if info.world_size != wanted:
            limit = f"rank_offset plus the number that /get_world_size gives, which is {wanted}"
            raise checks.invalid("world_size", info.world_size, limit)
        place = info.master_address, info.master_port
        meeting = Meeting(config["backend"], *place, info.rank_offset, wanted, config["timeout"])
        await _wait_for_listener(meeting)
        self._joined, self._manifests = None, {}
        await self._steer("join_trainer", *meeting)
        self._joined = info

    async def start(self) -> None:
        self._require_joined()
        await self._steer("start_transfer")

    async def receive(self, info: UpdateInfo) -> None:
        self._require_joined()
        try:
            manifest = self._manifests[info.src] = self._manifest(info)
        except InputError:
            await self._steer("abandon_transfer")
            raise
        await self._steer("receive_transfer", *manifest)

    async def finish(self) -> None:
        self._require_joined()
        await self._steer("finish_transfer")

    @property
    def _config(self) -> dict[str, Any]:
        if self._given_config is None:
            raise ApiError(404, "this route needs a server with --weight-transfer-config")
        return self._given_config

    def _require_joined(self) -> InitInfo:
        if self._config and self._joined:
            return self._joined
        raise InputError("no trainer has joined; call /init_weight_transfer_engine first")

    def _manifest(self, info: UpdateInfo) -> Manifest:
        joined, names = self._require_joined(), info.names
        checks.integer("src", info.src, 0, joined.rank_offset - 1)
        if not len(set(names)) == len(names) == len(info.dtype_names) == len(info.shapes):
            raise InputError(
                f"update_info has {len(names)} names ({len(set(names))} distinct), "
                f"{len(info.dtype_names)} dtype_names and {len(info.shapes)} shapes; give one of "
                "each for each tensor"
            )
        if not names and info.src in self._manifests:
            return self._manifests[info.src]
        if not names:
            raise checks.invalid("names", names, "those of the tensors that are sent")
        if math.prod(largest := max(info.shapes, key=math.prod)) > _MAX_VALUES:
            raise checks.invalid("each of shapes", largest, f"of at most {_MAX_VALUES} values")
        packing: Packing = self._config["packing"] if joined.packed else "none"
        packing, sizer = ("whole", info) if info.packed else (packing, joined)
        tensors = names, list[str](info.dtype_names), info.shapes
        return Manifest(*tensors, info.src, packing, sizer.packed_buffer_size_bytes)

    async def _steer(self, method: str, *args: Any) -> None:
        await self._engine._dispatcher.steer("transfer", method=method, args=args)


async def _wait_for_listener(meeting: Meeting) -> None:
    """The engine stands still while it joins, so it is not asked before the trainer is there."""
    with suppress(TimeoutError):
        async with asyncio.timeout(meeting.timeout):
            while True:
                with suppress(OSError):
                    _, writer = await asyncio.open_connection(meeting.host, meeting.port)
                    writer.close()
                    return
                await asyncio.sleep(_RETRY_SECONDS)
    raise InputError(
        f"no trainer listened at {meeting.host}:{meeting.port} within {meeting.timeout:g} seconds; "
        "open its store while this request waits, or raise the timeout of --weight-transfer-config"
    )
