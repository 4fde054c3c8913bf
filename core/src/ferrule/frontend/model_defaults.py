"""What a model's generation_config.json says: how to sample by default, and where a text ends."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ferrule.api.engine_args import EngineArgs, model_source
from ferrule.text import checks
from ferrule.weights.source import ModelSource

_FILE = "generation_config.json"
_PARAMETERS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelDefaults:
    sampling: dict[str, Any] = field(default_factory=dict)
    """Arguments of `SamplingParams`; only those that the model sets."""
    eos_token_ids: tuple[int, ...] = ()
    suppressed_ids: tuple[int, ...] = ()
    """Sampled only by a request that names them."""

    @classmethod
    def load(cls, args: EngineArgs) -> "ModelDefaults":
        source = model_source(args)
        config = (source.json("config.json") or {}) | (args.hf_overrides or {})
        _refuse_a_head(source.name, config)
        if args.generation_config in ("auto", "vllm"):
            generation = source.json(_FILE) or {}
        elif (found := ModelSource(args.generation_config).json(_FILE)) is not None:
            generation = found
        else:
            raise checks.invalid(
                "generation_config",
                args.generation_config,
                f"'auto', 'vllm' or a folder with a {_FILE}",
            )

        overrides = args.override_generation_config or {}
        known = [*_PARAMETERS, "eos_token_id", "suppress_tokens"]
        for key in overrides:
            checks.choice("a key of override_generation_config", key, known)
        chosen = ({} if args.generation_config == "vllm" else generation) | overrides
        sampling = {
            ours: chosen[key] for key, ours in _PARAMETERS.items() if chosen.get(key) is not None
        }

        text = config.get("text_config")
        sources = overrides, generation, config, text if isinstance(text, dict) else {}
        return cls(sampling, _ids("eos_token_id", *sources), _ids("suppress_tokens", *sources))


def _refuse_a_head(name: str, config: Mapping[str, Any]) -> None:
    """vLLM runs one of `speculators` with the model that it names, so users will pass it here."""
    match config:
        case {"speculators_config": {"algorithm": method, "verifier": {"name_or_path": model}}}:
            drafts = json.dumps({"method": method, "model": name})
            raise checks.InputError(
                f"{name!r} is a drafter's head and no whole model; run the one that it was trained "
                f"for, {model!r}, with --speculative-config '{drafts}'",
                "model",
            )


def _ids(key: str, *sources: Mapping[str, Any]) -> tuple[int, ...]:
    """From the first source that has the key."""
    given: Any = next((each[key] for each in sources if each.get(key) is not None), [])
    ids = given if isinstance(given, list) else [given]
    return tuple(checks.integer(f"the model's {key}", each) for each in ids)
