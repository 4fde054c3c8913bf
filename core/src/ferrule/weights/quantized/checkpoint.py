"""A quantised checkpoint, in which each layer's tensors pass for the one weight that they make."""

import re
from collections import defaultdict
from collections.abc import Hashable

from torch import Tensor

from ..named import DENSE_DTYPES, NamedTensors
from ..stored import Stored
from .scheme import Layer, Scheme, Unreadable

# Inputs and the cache are scaled by each token's own range, or not rounded at all.
_CALIBRATION = re.compile(
    r".*[._](activation|input|output|[qkv]|kv|prob)_(global_)?(scale|zero_point)"
    r"|.*\.[kv]_proj\.[kv]_bias"
)
_CODES = ("qweight", "weight_packed", "weight_blocks", "weight")


class QuantizedTensors(NamedTensors):
    def __init__(
        self, model_name: str, tensors: dict[str, Tensor], stamp: Hashable, scheme: Scheme
    ) -> None:
        kept = {name: x for name, x in tensors.items() if not _CALIBRATION.fullmatch(name)}
        super().__init__(model_name, kept, stamp)
        self._scheme = scheme
        self._layers: dict[str, dict[str, Tensor]] = {}
        names: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for name in kept:
            if found := _weight_and_part(name, scheme.parts):
                names[found[0]][found[1]] = name
        for weight, parts in names.items():
            codes = next((kept[parts[part]] for part in _CODES if part in parts), None)
            if codes is not None and codes.dtype not in DENSE_DTYPES:
                self._layers[weight] = {part: kept.pop(name) for part, name in parts.items()}
                kept[weight] = codes
        # Early GPTQ gave a bias of zeros to layers that have none.
        biases = (name.removesuffix("weight") + "bias" for name in self._layers)
        self._idle = {name for name in biases if name in kept and not kept[name].any()}

    def is_quantized(self, name: str) -> bool:
        return name in self._layers

    def is_idle(self, name: str) -> bool:
        return name in self._idle

    def take(self, name: str, *shape: int) -> Tensor:
        if self.is_quantized(name):
            raise self._mismatch(f"tensor {name} is quantised, and the model needs it unquantised")
        return super().take(name, *shape)

    def take_matrix(self, name: str, num_rows: int, width: int) -> Stored:
        if not self.is_quantized(name):
            return super().take_matrix(name, num_rows, width)
        module, parts = name.removesuffix(".weight"), self._take_parts(name)
        return self._read(Layer(module, (num_rows, width), parts, is_stacked=module == name))

    def take_stack(
        self, name: str, count: int, num_rows: int, width: int, *, transposed: bool
    ) -> list[Stored]:
        """Quantised matrices whose tensors have a first axis of `count`, or are one number."""
        parts = self._take_parts(name)
        parts |= {part: x.flatten().expand(count) for part, x in parts.items() if x.numel() == 1}
        for part, x in parts.items():
            if x.shape[:1] != (count,):
                whole = name + part.removeprefix("weight")
                raise self._mismatch(f"tensor {whole} has shape {[*x.shape]}, for {count} experts")
        if transposed and "weight" in parts:
            parts = {part: x.mT if x.ndim == 3 else x for part, x in parts.items()}
        each = ({part: x[index] for part, x in parts.items()} for index in range(count))
        return [self._read(Layer(name, (num_rows, width), own, is_stacked=True)) for own in each]

    def _take_parts(self, name: str) -> dict[str, Tensor]:
        del self._tensors[name]
        return self._layers.pop(name)

    def _read(self, layer: Layer) -> Stored:
        try:
            return self._scheme.read(layer)
        except Unreadable as problem:
            raise self._mismatch(str(problem)) from None


def _weight_and_part(name: str, parts: tuple[str, ...]) -> tuple[str, str] | None:
    """`x.weight_scale` is a part of `x.weight`, as `x_scale` or `x_weight_scale` is of a stack."""
    module, _, last = name.rpartition(".")
    if last in parts:
        return f"{module}.weight", last
    for part in sorted(parts, key=len, reverse=True):
        for ending in f"_{part}", part.removeprefix("weight"):
            if part.startswith("weight") and last.endswith(f"_proj{ending}"):
                return name.removesuffix(ending), part
    return None
