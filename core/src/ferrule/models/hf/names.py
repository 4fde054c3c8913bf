"""Finding a model's weights in a checkpoint, where transformers' rules say they are."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.named import NamedTensors
from ferrule.weights.quantized.checkpoint import QuantizedTensors
from ferrule.weights.stored import Stored

from .code import ModelCode, PreTrained, mismatch
from .refusal import Unfit

_SPARE = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
# How experts that were saved one by one are stacked, and the parts that each stack then has.
_STACKS = {
    ("gate_up_proj", "MergeModulelist(0) Concatenate(1)"): ("gate_proj", "up_proj"),
    ("down_proj", "MergeModulelist(0)"): ("down_proj",),
}


class WeightNames:
    def __init__(self, code: ModelCode, model: PreTrained) -> None:
        """`model` is a skeleton that is still as its code made it."""
        self._code, self._prefix = code, model.base_model_prefix
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        spare = *(model._keys_to_ignore_on_load_unexpected or ()), *_SPARE
        self._spare = re.compile("|".join(spare))
        firsts: dict[Tensor, str] = {}
        tensors = model.state_dict(keep_vars=True)
        self._first_names = {name: firsts.setdefault(x, name) for name, x in tensors.items()}
        """Tied weights have several."""

    def view(
        self, checkpoint: Checkpoint, dtype: torch.dtype, needed: Collection[str]
    ) -> Checkpoint:
        """Its tensors under the model's names. Only if one of those `needed` must be converted does
        transformers read them all."""
        assert isinstance(checkpoint, NamedTensors)
        keys: dict[str, str] = {}
        unknown, converted = [], set()
        for key in checkpoint:
            name, pattern = self._rename(key)
            if name not in self._first_names:
                is_spare = checkpoint.is_idle(key) or any(map(self._spare.search, (name, key)))
                unknown += [] if is_spare else [key]
            elif own := self._expert(name, pattern, key) if pattern else name:
                keys[own] = key
            else:
                converted.add(name.rpartition(".")[0])
        if unknown:
            raise mismatch("holds, to no purpose,", unknown)
        if modules := [x for x in converted if any(name.startswith(x) for name in needed)]:
            if isinstance(checkpoint, QuantizedTensors):
                raise Unfit(
                    f"transformers rearranges the weights of {min(modules)} as it loads them, "
                    "which quantised ones do not allow; use an unquantised copy"
                )
            return NamedTensors(checkpoint.model_name, self._code.pretrained(dtype).state_dict())
        for name, first in self._first_names.items():
            if first not in keys and name in keys:
                keys[first] = keys.pop(name)
        return _Renamed(checkpoint, keys)

    def _rename(self, key: str) -> tuple[str, str | None]:
        """The weight that the tensor goes into, and if it is converted, by which pattern."""
        names: dict[str, Any] = self._first_names
        found = rename_source_key(key, self._renamings, self._converters, self._prefix, names)
        return (key, None) if found[0] not in names and key in names else found

    def _expert(self, stack: str, pattern: str, key: str) -> str | None:
        """A name for the tensor, if all that happens to it is to be stacked with other experts."""
        rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
        steps = " ".join(f"{type(x).__name__}({getattr(x, 'dim', '')})" for x in rule.operations)
        module, _, name = stack.rpartition(".")
        if not (parts := _STACKS.get((name, steps))):
            return None
        index = next(word for word in reversed(key.split(".")) if word.isdigit())
        return f"{module}.{index}.{parts[rule.source_patterns.index(pattern)]}.weight"


class _Renamed:
    def __init__(self, checkpoint: Checkpoint, keys: Mapping[str, str]) -> None:
        self._checkpoint, self._keys = checkpoint, keys

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def take(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.take(self._keys.get(name, name), *shape)

    def take_matrix(self, name: str, num_rows: int, width: int) -> Stored:
        return self._checkpoint.take_matrix(self._keys.get(name, name), num_rows, width)

    def check_all_taken(self, but: str) -> None:
        pass
