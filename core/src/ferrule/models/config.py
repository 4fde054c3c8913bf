"""A model's config.json, read without transformers, whose import takes seconds."""

import math
from collections.abc import Mapping
from typing import Any

from ferrule.weights.source import ModelSource


class ModelConfig:
    """Checked access to the fields. A null counts as absent, and is listed in `nulls`."""

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self.name = name
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.nulls = fields.keys() - self.fields.keys()

    @classmethod
    def load(cls, source: ModelSource, overrides: Mapping[str, Any]) -> "ModelConfig":
        fields = source.json("config.json")
        if fields is None:
            raise FileNotFoundError(
                f"{source.name!r} has no config.json; pass the folder that a model was saved to"
            )
        return cls(source.name, {**fields, **overrides})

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

    def choice(self, key: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(f"{key}={value!r}, but Ferrule supports only {', '.join(choices)}")
        return choices[value]

    def error(self, problem: str) -> ValueError:
        return ValueError(f"the config of {self.name!r} has {problem}")
