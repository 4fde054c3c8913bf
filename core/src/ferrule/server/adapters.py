"""`--lora-modules`: the adapters that requests may name as their model."""

import json

from ferrule.api.engine_args import EngineArgs, model_names
from ferrule.api.lora import LoRARequest
from ferrule.text import checks
from ferrule.text.checks import InputError

from .args import ServerArgs

_FORM = 'name=path, or JSON as in {"name": "sql", "path": "adapters/sql"}'


def served_adapters(engine_args: EngineArgs, args: ServerArgs) -> dict[str, LoRARequest]:
    """By name. It reads no file, so it can refuse before the model loads."""
    if args.lora_modules and not engine_args.enable_lora:
        raise InputError("--lora-modules names LoRA adapters, which need --enable-lora")
    adapters: dict[str, LoRARequest] = {}
    for lora_id, word in enumerate(args.lora_modules or (), 1):
        adapter = _parse(word, lora_id)
        if adapter.name in adapters or adapter.name in model_names(engine_args):
            raise InputError(
                f"--lora-modules: the name {checks.show(adapter.name)} is taken; choose another"
            )
        adapters[adapter.name] = adapter
    return adapters


def _parse(word: str, lora_id: int) -> LoRARequest:
    name, _, path = word.partition("=")
    try:
        fields = json.loads(word) if word.startswith("{") else {"name": name, "path": path}
        name, path = (checks.text(key, fields.pop(key)) for key in ("name", "path"))
        parent = fields.pop("base_model_name", None)
        if not fields:
            return LoRARequest(name, lora_id, path, parent and checks.text("parent", parent))
    except (ValueError, KeyError, RecursionError):
        pass
    raise checks.invalid("each of --lora-modules", word, _FORM)
