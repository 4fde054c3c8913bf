"""PEFT's adapter_config.json: each module's rank and scale, and what cannot be honoured."""

import math
import re
import sys
from pathlib import Path
from reprlib import repr as brief
from typing import Any, Self

from .adapter import SavedFactors, SavedTensor
from .source import ModelSource

_KNOWN_RELEASE = (0, 22)
# The fields of that release of PEFT that change the result in a way that the tensors do not show.
_VARIANTS = {
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias"),
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices"),
    *("arrow_config", "astra_config", "kasa_config", "monteclora_config", "velora_config"),
}
# PEFT ignores the fields that it does not know, where training tools keep their notes. But a later
# release may know more, and it names its variants so.
_LATER_VARIANT = re.compile(
    r"(?!use_rslora$|(eva|corda|loftq|lora_ga|megatron|runtime)_config$)(use_.*|.*_config)"
)
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The others, such as PiSSA's, change the base model's weights too.
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_NOT_FOUND = (
    "there is no such folder, and no such adapter could be fetched from the hub; check the path "
    "and the network, and pass hf_token for a private one"
)


class PeftConfig:
    def __init__(self, fields: dict[str, Any]) -> None:
        release = re.findall(r"\d{1,9}", str(fields.get("peft_version")))[:2]
        is_later = tuple(map(int, release)) > _KNOWN_RELEASE
        for name, value in fields.items():
            is_variant = name in _VARIANTS or (is_later and _LATER_VARIANT.fullmatch(name))
            if value and (is_variant or value not in _ALLOWED.get(name, [value])):
                raise ValueError(
                    f"its config has {name:.80}={brief(value)}, and only plain LoRA is supported; "
                    "merge it into the model with PEFT's merge_and_unload"
                )
        self.base_model = str(fields.get("base_model_name_or_path") or "")
        parameters = fields.get("target_parameters")
        self._parameters = (
            tuple(f".{x}" for x in parameters) if isinstance(parameters, list) else ()
        )
        self._is_stabilised = bool(fields.get("use_rslora"))
        self._ranks = _by_module(fields, "r", "rank_pattern")
        self._alphas = _by_module(fields, "lora_alpha", "alpha_pattern")

    @classmethod
    def load(cls, source: ModelSource) -> Self:
        if (path := Path(source.name).expanduser()).is_file():
            raise ValueError("it is a file; pass the folder that PEFT saved")
        try:
            fields = source.json("adapter_config.json")
        except FileNotFoundError as error:
            raise ValueError(f"{_NOT_FOUND} ({error})") from error
        if fields is None:
            lacking = "it has no adapter_config.json; pass the folder that PEFT saved"
            raise ValueError(lacking if path.is_dir() else _NOT_FOUND)
        return cls(fields)

    def targets(self, parameter: str) -> bool:
        """Whether `target_parameters` names it."""
        return f".{parameter}".endswith(self._parameters)

    def factors(
        self, module: str, down: SavedTensor, up: SavedTensor, own: tuple[int, int], count: int = 1
    ) -> SavedFactors:
        """With their scale, if they fit `count` matrices of the shape `own`."""
        key = f"{module}.weight" if self.targets(f"{module}.weight") else module
        rank = count * self._rank(key)
        if (down.shape, up.shape) == ((rank, own[1]), (own[0], rank)):
            return SavedFactors(module, down, up, self._scale(key))
        is_rank_wrong = (up.shape[:1], down.shape[1:]) == (own[:1], own[1:])
        cause = (
            "its config and weights belong together" if is_rank_wrong else "it is for this model"
        )
        raise ValueError(
            f"its factors of {module} are {list(up.shape)} and {list(down.shape)}, where this "
            f"model and a rank of {rank // count} need {[own[0], rank]} and {[rank, own[1]]}; "
            f"check that {cause}"
        )

    def _rank(self, module: str) -> int:
        rank = _look_up(self._ranks, module)
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"its config gives {module} a rank of {rank}; mend it")
        return rank

    def _scale(self, module: str) -> float:
        rank = self._rank(module)
        return _look_up(self._alphas, module) / (math.sqrt(rank) if self._is_stabilised else rank)


def _by_module(fields: dict[str, Any], usual: str, special: str) -> dict[re.Pattern[str], float]:
    """A pattern is a regular expression for the end of a module's name. The first match counts."""
    patterns = fields.get(special) or {}
    try:
        values = {re.compile(rf"(.*\.)?({key})"): value for key, value in patterns.items()}
    except (AttributeError, re.error):
        raise ValueError(
            f"its config has {special}={brief(patterns)}, which must map regular expressions to "
            "numbers; mend it"
        ) from None
    values[re.compile(".*")] = fields.get(usual, 8)
    for value in values.values():
        if type(value) not in (int, float) or not abs(value) <= sys.maxsize:
            raise ValueError(
                f"its config has {brief(value)} in {usual} or {special}, where a number must be; "
                "mend it"
            )
    return values


def _look_up(values: dict[re.Pattern[str], float], module: str) -> float:
    return next(value for pattern, value in values.items() if pattern.fullmatch(module))
