"""The routes that change the engine, under vLLM's names. They read safetensors, and run no code."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ferrule.api.engine_args import model_names, num_workers
from ferrule.api.lora import LoRARequest
from ferrule.text import checks
from ferrule.text.checks import InputError

from . import costs
from .args import ServerArgs
from .bodies import check_size, decode_json, measure_json
from .budget import Account
from .errors import ApiError
from .http.endpoint import read_bytes
from .http.refusals import json_response
from .replies import Json
from .service import Service
from .weight_transfer import InitInfo, UpdateInfo, WeightTransfer


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    """From the query, or from a JSON body."""


class _Folder(_Arguments):
    model_path: str


class _Init(_Arguments):
    init_info: InitInfo


class _Start(_Arguments):
    is_checkpoint_format: bool = True


class _Update(_Arguments):
    update_info: UpdateInfo


class _Finish(_Arguments):
    weight_version: str | None = None
    """A trainer's name for it. Outputs have the engine's count."""


class _Format(_Arguments):
    config_format: Literal["json", "text"] = "json"


class _Pause(_Arguments):
    mode: str = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class _Sleep(_Arguments):
    level: int = 1
    mode: str = "abort"


class _Wake(_Arguments):
    tags: list[str] | None = None


class _Unload(_Arguments):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


_Given = TypeVar("_Given", bound=_Arguments)


class _Actions:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self._adapters = service.intake.adapters
        self._adapter_ids = itertools.count(len(self._adapters) + 1)
        self._adapter_turn = asyncio.Lock()
        self._transfer = WeightTransfer(self._engine, service.args.weight_transfer_config)

    async def update_weights(self, given: _Folder) -> Json:
        """Replace some or all weights by those in the server's folder `model_path`."""
        version = await self._engine._dispatcher.steer(
            "update_weights",
            weights=checks.path("model_path", given.model_path),
            load_format="safetensors",
        )
        return {"success": True, "weight_version": version}

    async def join_trainer(self, given: _Init) -> Json:
        """Have the workers join the group that a trainer opens, as `init_info` says."""
        await self._transfer.join(given.init_info)
        return {"success": True}

    async def start_transfer(self, given: _Start) -> Json:
        """Begin an update. From its first tensor to its end, the engine runs no step."""
        if not given.is_checkpoint_format:
            raise checks.invalid("is_checkpoint_format", False, "true: send transformers' tensors")
        await self._transfer.start()
        return {"success": True}

    async def receive_transfer(self, given: _Update) -> Json:
        """Take the tensors that `update_info` lists, which the trainer broadcasts meanwhile."""
        await self._transfer.receive(given.update_info)
        return {"success": True}

    async def finish_transfer(self, _: _Finish) -> Json:
        """End an update, which makes a new version."""
        await self._transfer.finish()
        return {"success": True, "weight_version": self._engine.weight_version}

    async def weight_version(self, _: _Arguments) -> Json:
        """Count the updates so far."""
        return {"weight_version": self._engine.weight_version}

    async def pause(self, given: _Pause) -> Json:
        """Run no step until /resume. `mode` is abort, wait or keep, for the requests in flight."""
        await self._engine.pause_generation(**msgspec.structs.asdict(given))
        return {"status": "paused"}

    async def resume(self, _: _Arguments) -> Json:
        """End a pause."""
        await self._engine.resume_generation()
        return {"status": "resumed"}

    async def is_paused(self, _: _Arguments) -> Json:
        """Say whether the engine is paused."""
        return {"is_paused": await self._engine.is_paused()}

    async def sleep(self, given: _Sleep) -> Json:
        """Give back the cache's memory, and at `level` 2 the weights' too."""
        await self._engine.sleep(given.level, given.mode)
        return await self.is_sleeping(given)

    async def wake_up(self, given: _Wake) -> Json:
        """Wake all, or only the `tags` weights or kv_cache."""
        await self._engine.wake_up(given.tags)
        return await self.is_sleeping(given)

    async def is_sleeping(self, _: _Arguments) -> Json:
        """Say whether the engine sleeps."""
        return {"is_sleeping": await self._engine.is_sleeping()}

    async def reset_prefix_cache(self, _: _Arguments) -> Json:
        """Forget all cached prefixes, unless a request is unfinished."""
        return {"success": await self._engine.reset_prefix_cache()}

    async def reset_encoder_cache(self, _: _Arguments) -> Json:
        """Forget all encoded images, as an update does by itself."""
        await self._engine.collective_rpc("forget_images")
        return {"success": True}

    async def world_size(self, _: _Arguments) -> Json:
        """Count the engine's workers."""
        return {"world_size": num_workers(self._engine._args)}

    async def server_info(self, _: _Format) -> Json:
        """Give the settings that trainers ask for, in vLLM's layout, and no path or key."""
        args, info = self._engine._args, self._engine._info

        def pick(*names: str) -> Json:
            return {name: getattr(args, name) for name in names}

        model = pick("quantization", "logprobs_mode", "max_logprobs") | {
            "dtype": f"torch.{info.dtype}",
            "max_model_len": info.max_model_len,
            "return_sampling_mask": False,
        }
        sizes = (f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data"))
        return {
            "vllm_config": {
                "model_config": model,
                "parallel_config": pick(*sizes),
                "lora_config": pick("max_loras", "max_lora_rank") if args.enable_lora else None,
                "weight_transfer_config": self._service.args.weight_transfer_config,
            }
        }

    async def load_adapter(self, given: _Load) -> Json:
        """Serve the adapter in the server's folder `lora_path` as the model `lora_name`."""
        name, path = checks.text("lora_name", given.lora_name), given.lora_path
        if not Path(checks.path("lora_path", path), "adapter_model.safetensors").is_file():
            raise checks.invalid("lora_path", path, "a folder with adapter_model.safetensors")
        async with self._adapter_turn:
            if name in model_names(self._engine._args):
                raise InputError(f"the name {checks.show(name)} is the model's; choose another")
            if (is_served := name in self._service.model_names) and not given.load_inplace:
                raise InputError(
                    f"the adapter {checks.show(name)} is loaded; pass load_inplace to replace it"
                )
            await self._engine.add_lora(new := LoRARequest(name, next(self._adapter_ids), path))
            old, self._adapters[name] = self._adapters.get(name), new
            self._service.model_names += [] if is_served else [name]
            if old:
                await self._engine.remove_lora(old.lora_int_id)
        return {"success": True}

    async def unload_adapter(self, given: _Unload) -> Json:
        """Stop serving the adapter `lora_name`. Its open requests finish."""
        name, served = given.lora_name, self._service.model_names
        if name not in self._adapters or name not in served:
            raise ApiError(404, f"no adapter {checks.show(name)} is loaded", "lora_name")
        # Its entry stays: a request that has just been let in must not get the base model.
        served.remove(name)
        await self._engine.remove_lora(self._adapters[name].lora_int_id)
        return {"success": True}


ROUTES: dict[str, tuple[str, Callable[[_Actions, Any], Awaitable[Json]], type[_Arguments]]] = {
    "/update_weights_from_disk": ("POST", _Actions.update_weights, _Folder),
    "/init_weight_transfer_engine": ("POST", _Actions.join_trainer, _Init),
    "/start_weight_update": ("POST", _Actions.start_transfer, _Start),
    "/update_weights": ("POST", _Actions.receive_transfer, _Update),
    "/finish_weight_update": ("POST", _Actions.finish_transfer, _Finish),
    "/weight_version": ("GET", _Actions.weight_version, _Arguments),
    "/pause": ("POST", _Actions.pause, _Pause),
    "/resume": ("POST", _Actions.resume, _Arguments),
    "/is_paused": ("GET", _Actions.is_paused, _Arguments),
    "/sleep": ("POST", _Actions.sleep, _Sleep),
    "/wake_up": ("POST", _Actions.wake_up, _Wake),
    "/is_sleeping": ("GET", _Actions.is_sleeping, _Arguments),
    "/reset_prefix_cache": ("POST", _Actions.reset_prefix_cache, _Arguments),
    "/reset_encoder_cache": ("POST", _Actions.reset_encoder_cache, _Arguments),
    "/server_info": ("GET", _Actions.server_info, _Format),
    "/get_world_size": ("GET", _Actions.world_size, _Arguments),
    "/v1/load_lora_adapter": ("POST", _Actions.load_adapter, _Load),
    "/v1/unload_lora_adapter": ("POST", _Actions.unload_adapter, _Unload),
}


def training_routes(service: Service) -> list[Route]:
    actions = _Actions(service)
    return [
        Route(
            path,
            update_wrapper(partial(_answer, service, partial(action, actions), kind), action),
            methods=[method],
        )
        for path, (method, action, kind) in ROUTES.items()
    ]


async def _answer(
    service: Service,
    action: Callable[[_Given], Awaitable[Json]],
    kind: type[_Given],
    request: Request,
) -> Response:
    try:
        with Account(service.budget) as account:
            return json_response(await action(await _read(service.args, account, request, kind)))
    except OSError as error:  # a folder that lacks its files, or a trainer that has gone
        raise ApiError(400, str(error)) from error
    except Exception as error:
        raise ApiError.of(error) from error


async def _read(args: ServerArgs, account: Account, request: Request, kind: type[_Given]) -> _Given:
    """Without a body it costs nothing, so that a full queue cannot keep an engine paused."""
    body = {}
    if data := await read_bytes(request.scope, request.receive, account, args.max_body_bytes):
        check_size(size := measure_json(data), args.max_json_depth, args.max_json_values)
        costs.charge_json(account, size)
        body = decode_json(data)
    if not isinstance(body, dict):
        raise ApiError.malformed("the body must be a JSON object")
    query = request.query_params
    fields = {key: query.getlist(key) if key == "tags" else query[key] for key in query}
    try:
        return msgspec.convert(fields | body, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError.malformed(str(error)) from None
