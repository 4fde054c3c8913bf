"""A GGUF file's tensors, under the names and in the layout that transformers would save."""

import re

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from ferrule.backend import Weight
from ferrule.backend.formats.blocks import dequantize

from ..mapping import MappedFile
from .architectures import find_architecture
from .config import model_config
from .reader import GGUFFile

_DENSE = {
    GGMLQuantizationType.F64: torch.float64,
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_ROTATED = re.compile(r".*\.self_attn\.[qk]_proj\.(weight|bias)")


class GGUFCheckpoint:
    def __init__(self, file: GGUFFile, *, has_data: bool) -> None:
        """Without data, the tensors have only their formats and shapes, and nothing is read."""
        self._has_data = has_data
        self._file, self._architecture = file, find_architecture(file)
        self._head_dim = model_config(file)["head_dim"]
        self._tensors = self._architecture.tensors(file)
        self._parts = {path: MappedFile(path) for path in {t.path for t in self._tensors.values()}}
        for kind in {tensor.type for tensor in self._tensors.values()} - _DENSE.keys():
            block = torch.zeros(1, GGML_QUANT_SIZES[kind][1], dtype=torch.uint8)
            try:
                dequantize(block, kind.name.lower(), torch.float32)
            except NotImplementedError:
                raise file.error(
                    f"it has tensors of type {kind.name}, which the gguf package cannot "
                    "dequantise; use a file of another type, such as Q4_K_M"
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> Tensor:
        weight = self._take_rows(name, shape)
        dense = weight.data if weight.format == "dense" else weight.dequantized(torch.float32)
        if self._architecture.norms_include_one and name.endswith("norm.weight"):
            dense = dense.float() - 1
        dense, order = dense.view(shape), self._order(name, shape[0])
        return dense if order is None else dense[order]

    def take_matrix(self, name: str, num_rows: int, width: int) -> Weight:
        weight, order = self.take_stored(name, num_rows, width)
        return weight if order is None else Weight(weight.data[order], weight.format)

    def take_stored(self, name: str, num_rows: int, width: int) -> tuple[Weight, Tensor | None]:
        return self._take_rows(name, (num_rows, width)), self._order(name, num_rows)

    def check_all_taken(self, but: str) -> None:
        if unknown := sorted(name for name in self._tensors if not re.fullmatch(but, name)):
            names = ", ".join(unknown[:3]) + ", ..." * (len(unknown) > 3)
            raise self._file.error(f"the model has no use for {len(unknown)} tensors ({names})")

    def _order(self, name: str, num_rows: int) -> Tensor | None:
        """Llama's queries and keys are stored as [head, pair, 2], and used as [head, 2, pair]."""
        if not (self._architecture.interleaves_rotary and _ROTATED.fullmatch(name)):
            return None
        return torch.arange(num_rows).view(-1, self._head_dim // 2, 2).mT.flatten()

    def _take_rows(self, name: str, shape: tuple[int, ...]) -> Weight:
        if (tensor := self._tensors.pop(name, None)) is None:
            raise self._file.error(f"it has no tensor for {name}")
        if tensor.shape != shape:
            raise self._file.error(
                f"its tensor for {name} has shape {[*tensor.shape]}, not {[*shape]}"
            )
        data = self._parts[tensor.path].view(tensor.offset, tensor.num_bytes)
        data = data if self._has_data else data.to("meta")
        rows = data.view(shape[0] if len(shape) > 1 else 1, -1)
        if tensor.type in _DENSE:
            return Weight(rows.view(_DENSE[tensor.type]))
        return Weight(rows, tensor.type.name.lower())
