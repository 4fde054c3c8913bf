"""A GGUF file's tensors, under the names and in the layout that transformers would save."""

import math
import re
from dataclasses import replace

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from ferrule.backend import Weight
from ferrule.backend.formats.blocks import dequantize, quantize

from ..mapping import MappedFile
from ..stored import block_width
from .architectures import find_architecture
from .config import model_config
from .reader import GGUFFile

_DENSE = {
    GGMLQuantizationType.F64: torch.float64,
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_ROTATED = re.compile(r".*\.(self_attn|mixer)\.[qk]_proj\.(weight|bias)")
_GAIN_LESS_ONE = re.compile(r".*(?<!linear_attn\.)norm\.weight")
_BY_VALUE_HEAD = re.compile(r".*\.linear_attn\.(in_proj_[ab]\.weight|A_log|dt_bias)")
_BY_VALUE = re.compile(r".*\.linear_attn\.(in_proj_(qkv|z)|conv1d)\.weight")


class GGUFCheckpoint:
    def __init__(self, file: GGUFFile, *, has_data: bool) -> None:
        """Without data, the tensors have only their formats and shapes, and nothing is read."""
        self._has_data = has_data
        self._file, self._architecture = file, find_architecture(file)
        self._config = model_config(file)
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
        if self._architecture.norms_include_one and _GAIN_LESS_ONE.fullmatch(name):
            dense = dense.float() - 1
        if name.endswith(".A_log"):  # the file has A itself
            dense = (-dense.double()).log()
        dense, order = dense.view(shape), self._order(name, shape[0])
        return dense if order is None else dense[order]

    def take_matrix(self, name: str, num_rows: int, width: int) -> Weight:
        weight, order = self.take_stored(name, num_rows, width)
        return weight if order is None else replace(weight, data=weight.data[order])

    def take_stored(self, name: str, num_rows: int, width: int) -> tuple[Weight, Tensor | None]:
        if name.endswith(".kv_b_proj.weight"):
            return self._take_latent_up(name, num_rows, width), None
        weight = self._take_rows(name, (num_rows, width))
        if self._is_tiled and name.endswith(".linear_attn.out_proj.weight"):
            weight = _with_runs_of_columns(weight, width, self._value_heads())
        return weight, self._order(name, num_rows)

    def check_all_taken(self, but: str) -> None:
        if unknown := sorted(name for name in self._tensors if not re.fullmatch(but, name)):
            names = ", ".join(unknown[:3]) + ", ..." * (len(unknown) > 3)
            raise self._file.error(f"the model has no use for {len(unknown)} tensors ({names})")

    def _take_latent_up(self, name: str, num_rows: int, width: int) -> Weight:
        """All but the oldest files hold it in two parts, with each head's keys transposed."""
        key_name, value_name = (name.replace("kv_b", part) for part in ("k_b", "v_b"))
        if name in self:
            for part in (key_name, value_name):
                self._tensors.pop(part, None)
            return self._take_rows(name, (num_rows, width))
        count, value_dim = self._config["num_attention_heads"], self._config["v_head_dim"]

        def heads(part: str, *shape: int) -> Tensor:
            stored = self._take_rows(part, (count, *shape))
            return stored.dequantized(torch.float32).view(count, *shape)

        keys = heads(key_name, width, num_rows // count - value_dim)
        return Weight(torch.cat((keys.mT, heads(value_name, value_dim, width)), 1).flatten(0, 1))

    def _order(self, name: str, num_rows: int) -> Tensor | None:
        """Where each row is stored, if not in its own place."""
        if self._architecture.interleaves_rotary and _ROTATED.fullmatch(name):
            # They are stored as [head, pair, 2], and used as [head, 2, pair].
            return torch.arange(num_rows).view(-1, self._config["head_dim"] // 2, 2).mT.flatten()
        if self._is_tiled and _BY_VALUE_HEAD.fullmatch(name):
            return self._value_heads()
        if self._is_tiled and _BY_VALUE.fullmatch(name):  # the values' rows come last
            heads, rows = self._value_heads(), torch.arange(num_rows)
            values = rows[-len(heads) * self._config["linear_value_head_dim"] :].view(
                len(heads), -1
            )
            values.copy_(values[heads])
            return rows
        return None

    @property
    def _is_tiled(self) -> bool:
        return self._architecture.tiles_value_heads and (
            self._config["linear_num_key_heads"] < self._config["linear_num_value_heads"]
        )

    def _value_heads(self) -> Tensor:
        """Where each of the delta rule's is stored."""
        heads = torch.arange(self._config["linear_num_value_heads"])
        return heads.view(-1, self._config["linear_num_key_heads"]).T.flatten()

    def _take_rows(self, name: str, shape: tuple[int, ...]) -> Weight:
        if (tensor := self._tensors.pop(name, None)) is None:
            raise self._file.error(f"it has no tensor for {name}")
        is_grouped_gain = len(shape) == 1 and name.endswith(
            (".mixer.norm.weight", ".mamba.norm.weight")
        )
        stored = (math.prod(tensor.shape),) if is_grouped_gain else tensor.shape
        if _squeezed(stored) != _squeezed(shape):
            raise self._file.error(
                f"its tensor for {name} has shape {[*tensor.shape]}, not {[*shape]}"
            )
        data = self._parts[tensor.path].view(tensor.offset, tensor.num_bytes)
        data = data if self._has_data else data.to("meta")
        rows = data.view(shape[0] if len(shape) > 1 else 1, -1)
        if tensor.type in _DENSE:
            return Weight(rows.view(_DENSE[tensor.type]))
        factor, scales = f"{name.removesuffix('.weight')}.scale", None
        if tensor.type == GGMLQuantizationType.NVFP4 and factor in self:  # of the whole matrix
            scales = self.take(factor, 1).float().expand(len(rows))
        return Weight(rows, tensor.type.name.lower(), scales)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _with_runs_of_columns(weight: Weight, width: int, order: Tensor) -> Weight:
    """Its equal runs of columns, in that `order`. Blocks that span two become Q8_0."""

    def reordered(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (len(order), -1))[:, order].flatten(1)

    if width // len(order) % block_width(weight.format) == 0:
        return replace(weight, data=reordered(weight.data))
    if weight.data.is_meta:
        return Weight(quantize(weight.data.new_empty(len(weight.data), width), "q8_0"), "q8_0")
    return Weight(quantize(reordered(weight.dequantized(torch.float32)), "q8_0"), "q8_0")
