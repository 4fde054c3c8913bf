"""The LoRA adapters in the host's memory. Each is read and checked before the engine sees it."""

import weakref
from collections import OrderedDict

from ferrule._locks import ForkSafe
from ferrule.api.engine_args import EngineArgs, model_source
from ferrule.api.lora import LoRARequest
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.weights.adapter import Adapter
from ferrule.weights.peft import Stamp, read_adapter, stamp_of
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerInfo

_USUAL_CAPACITY = 8

_Key = tuple[int, str]
"""An id and a path, so that an id which is used again never gives the old weights."""


class Adapters:
    """Any thread may use it. Beyond `max_cpu_loras`, it keeps those that open requests use.

    One that is saved again is read again. One whose files are gone stays as it was.
    """

    def __init__(self, args: EngineArgs, info: WorkerInfo) -> None:
        self._args, self._info = args, info
        self._capacity = args.max_cpu_loras or max(args.max_loras, _USUAL_CAPACITY)
        self._recent: OrderedDict[_Key, Adapter] = OrderedDict()
        self._alive: weakref.WeakValueDictionary[_Key, Adapter] = weakref.WeakValueDictionary()
        self._stamps: weakref.WeakKeyDictionary[Adapter, Stamp] = weakref.WeakKeyDictionary()
        self._pinned: dict[_Key, Stamp] = {}
        self._lock, self._reading = ForkSafe(), ForkSafe()

    def is_loaded(self, request: object) -> bool:
        return self._find(self._key(request)) is not None

    def load(self, request: LoRARequest) -> Adapter:
        key = self._key(request)
        if adapter := self._find(key):
            return adapter
        with self._reading:  # so that requests which come together read it once
            adapter = self._find(key) or self._read(request.lora_name, key)
            with self._lock:
                self._keep(key, adapter)
        return adapter

    def add(self, request: LoRARequest) -> None:
        """With `load_inplace`, what its id stood for goes, once the new one has been read."""
        key = self._key(request)
        if not checks.flag("load_inplace", request.load_inplace):
            self.load(request)
            return
        with self._reading:
            adapter = self._read(request.lora_name, key)
            self.remove(request.lora_int_id)
            with self._lock:
                self._keep(key, adapter)

    def pin(self, request: LoRARequest) -> None:
        """Never use other weights than its files hold now."""
        key = self._key(request)
        self._pinned[key] = stamp_of(key[1])

    def remove(self, lora_id: int) -> bool:
        """Open requests finish with it."""
        checks.integer("lora_id", lora_id)
        with self._lock:
            keys = [key for key in self._alive if key[0] == lora_id]
            for key in keys:
                self._alive.pop(key, None)
                self._recent.pop(key, None)
        return bool(keys)

    def ids(self) -> set[int]:
        with self._lock:
            return {lora_id for lora_id, _ in self._recent}

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()

    def _key(self, request: object) -> _Key:
        if not isinstance(request, LoRARequest):
            raise checks.invalid("lora_request", request, "a LoRARequest")
        name = checks.text("lora_name", request.lora_name)
        if not self._args.enable_lora:
            raise InputError(
                f"the LoRA adapter {checks.show(name)} needs an engine with enable_lora=True",
                "lora_request",
            )
        path = checks.path("lora_path", request.lora_path)
        return checks.integer("lora_int_id", request.lora_int_id, 1), path

    def _find(self, key: _Key) -> Adapter | None:
        stamp = self._pinned.get(key) or stamp_of(key[1])
        with self._lock:
            if not (adapter := self._alive.get(key)) or (stamp and stamp != self._stamps[adapter]):
                return None
            self._keep(key, adapter)
            return adapter

    def _keep(self, key: _Key, adapter: Adapter) -> None:
        self._alive[key] = self._recent[key] = adapter
        self._recent.move_to_end(key)
        if len(self._recent) > self._capacity:
            self._recent.popitem(last=False)

    def _read(self, name: str, key: _Key) -> Adapter:
        args, info, (_, path) = self._args, self._info, key
        source = ModelSource(path, download_dir=args.download_dir, token=args.hf_token)
        base = None if args.load_format == "dummy" else model_source(args)
        targets, stamp = info.adapter_targets, stamp_of(path)
        try:
            if stamp != self._pinned.get(key, stamp):
                raise ValueError("its files have changed since the start; start again")
            adapter = read_adapter(
                source, targets, args.max_lora_rank, info.dtype, base, info.expert_targets
            )
            if stamp != stamp_of(path):
                raise ValueError("it was being saved while it was read; try again")
        except (ValueError, OSError) as error:
            raise InputError(
                f"the LoRA adapter {checks.show(name)} at {path!r:.300} cannot be used: {error}",
                "lora_request",
            ) from error
        with self._lock:
            self._stamps[adapter] = stamp
        return adapter
