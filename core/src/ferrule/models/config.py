"""A model's config.json, read without transformers, whose import takes seconds."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from ferrule.weights.source import ModelSource

logger = logging.getLogger(__name__)

_PARTS = ("text_config", "vision_config")
_SHARED = (
    *("dtype", "torch_dtype", "tie_word_embeddings"),
    *("quantization_config", "compression_config"),
)

ROPE_UNSCALED = ("rope_theta", "partial_rotary_factor")
_ROPE_NESTED = ("rope_parameters", "rope_scaling")
_ROPE_FLAT = {
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    **{key: key for key in ROPE_UNSCALED},
}


@dataclass(frozen=True, kw_only=True)
class Drafting:
    """The engine will verify drafts.

    Attributes:
        drafter: "mtp" or "eagle3", if the worker makes them itself.
        max_tokens: Of one draft.
        source: Of an EAGLE-3 head.
    """

    max_tokens: int
    drafter: str | None = None
    source: ModelSource | None = None


@dataclass(frozen=True, kw_only=True)
class ModelChoices:
    """The engine arguments that decide how a model is built."""

    source: ModelSource | None = None
    trust_remote_code: bool = False
    model_impl: str = "auto"
    """"auto", "ferrule" or "transformers"."""
    disable_sliding_window: bool = False
    language_model_only: bool = False
    load_format: str = "auto"
    drafting: Drafting | None = None


class ModelConfig:
    """Checked access to the fields. A null counts as absent, but takes no family's default."""

    def __init__(
        self, name: str, fields: Mapping[str, Any], choices: "ModelChoices | None" = None
    ) -> None:
        self.name, self.choices = name, choices or ModelChoices()
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.nulls = fields.keys() - self.fields.keys()

    @classmethod
    def load(
        cls,
        source: ModelSource,
        overrides: Mapping[str, Any],
        choices: "ModelChoices | None" = None,
    ) -> "ModelConfig":
        fields = source.json("config.json")
        if fields is None:
            raise FileNotFoundError(
                f"{source.name!r} has no config.json; pass the folder that a model was saved to"
            )
        known = set(fields)
        if isinstance(text := fields.get("text_config"), dict):
            known, overrides = known | text.keys(), _handed_down(fields, overrides)
        for key in overrides.keys() - known:
            for meant in get_close_matches(str(key), known, n=1, cutoff=0.9):
                logger.warning("hf_overrides has the new key %r; did you mean %r?", key, meant)
        fields = _overridden(fields, overrides)
        return cls(source.name, fields, replace(choices or ModelChoices(), source=source))

    def replace(self, **fields: Any) -> "ModelConfig":
        return ModelConfig(
            self.name, dict.fromkeys(self.nulls) | self.fields | fields, self.choices
        )

    def without_images(self) -> "ModelConfig":
        choices = replace(self.choices, language_model_only=True)
        return ModelConfig(self.name, dict.fromkeys(self.nulls) | self.fields, choices)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ModelConfig":
        given = self.fields.keys() | self.nulls
        return self.replace(**{key: defaults[key] for key in defaults.keys() - given})

    def nested(self, key: str) -> "ModelConfig":
        """A part's own config, with the fields that speak for the whole checkpoint."""
        if not isinstance(part := self.get(key), dict):
            raise self.error(f"{key}={part!r}, which must be an object")
        shared = {name: self.fields[name] for name in _SHARED if name in self.fields}
        return ModelConfig(self.name, part | shared, self.choices)

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self.error(f"{key}={value!r}, which must be a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.error(f"{key}={value!r}, which must be a number, 0 or more")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.error(f"{key}={value!r}, which must be true or false")
        return bool(value)

    def indices(self, key: str, default: Iterable[int] = ()) -> set[int]:
        value = self.get(key, list(default))
        if not isinstance(value, list) or any(type(index) is not int for index in value):
            raise self.error(f"{key}={value!r}, which must be a list of indices")
        return set(value)

    def choice(self, key: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(f"{key}={value!r}, but Ferrule supports only {', '.join(choices)}")
        return choices[value]

    def require(self, **supported: Any) -> None:
        """Refuses a field that is present with any other value."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.error(
                    f"{key}={self.get(key)!r}, but this family supports only {key}={value!r}"
                )

    def error(self, problem: str) -> ValueError:
        return ValueError(f"the config of {self.name!r} has {problem}")


def _handed_down(wrapper: Mapping[str, Any], overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """An override reaches a wrapper's text model too, unless the field is the wrapper's alone."""
    own = {"model_type", "architectures", *_PARTS} | wrapper.keys() - wrapper["text_config"].keys()
    if not isinstance(named := overrides.get("text_config", {}), dict):
        return overrides  # `nested` refuses it
    shared = {key: value for key, value in overrides.items() if key not in own}
    return {**overrides, "text_config": shared | named}


def _overridden(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override of a part's config changes the fields that it names, and keeps the others."""
    parts = {
        key: _overridden(saved[key], overrides[key])
        for key in _PARTS
        if isinstance(saved.get(key), dict) and isinstance(overrides.get(key), dict)
    }
    rope = saved.get("rope_parameters")
    if isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values()):
        return {**saved, **overrides, **parts, **_overridden_rope_by_type(rope, overrides)}
    return {**saved, **overrides, **parts, **_overridden_rope(saved, overrides)}


def _overridden_rope_by_type(
    saved: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """With rope settings for each type of layer, an override that names none is the full ones'."""
    given = overrides.get("rope_parameters")
    if isinstance(given, dict) and any(isinstance(each, dict) for each in given.values()):
        changes = {kind: {"rope_parameters": each} for kind, each in given.items()}
    else:
        local = {"rope_theta": overrides.get("rope_local_base_freq")}
        changes = {"full_attention": dict(overrides), "sliding_attention": local}
    rope = dict(saved)
    for kind, change in changes.items():
        rope[kind] = _overridden({"rope_parameters": saved.get(kind)}, change)["rope_parameters"]
    return {"rope_parameters": {k: v for k, v in rope.items() if v is not None or k in saved}}


def _overridden_rope(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rope settings have several spellings, and an override wins whichever the file uses.

    A new scaling replaces the saved one, and keeps the saved base and share unless it names them.
    """
    old, new = ([f[key] for key in _ROPE_NESTED if f.get(key)] for f in (saved, overrides))
    flat = {ours: overrides[k] for k, ours in _ROPE_FLAT.items() if overrides.get(k) is not None}
    replaces_scaling = any(key in overrides for key in _ROPE_NESTED)
    if not (flat or replaces_scaling) or not all(isinstance(each, dict) for each in old + new):
        return {}  # `Rotary` refuses what is malformed
    rope = {key: each[key] for each in old for key in ROPE_UNSCALED if key in each}
    if old and not replaces_scaling:
        rope |= old[-1]
    return {"rope_scaling": None, "rope_parameters": rope | flat | (new[-1] if new else {})}
