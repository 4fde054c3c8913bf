"""What the answers should be: one whole sequence at a time, with no cache, paging or padding.

Nothing here calls the engine's own layers.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .tiny_models import TinyModel


def rotary_angles(num_positions: int, dim: int, theta: float) -> Tensor:
    """[num_positions, dim / 2] They are float32 by definition, as models are trained that way."""
    frequencies = 1 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    return torch.arange(num_positions, dtype=torch.float32)[:, None] * frequencies


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Rotate [num_tokens, num_heads, head_dim], channel `i` paired with `i + dim / 2`."""
    half = angles.shape[1]
    angles = angles[: len(heads), None].double()
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)


def dense_attention(
    query: Tensor,  # [num_queries, num_heads, head_dim], the last tokens of the sequence
    key: Tensor,  # [num_tokens, num_kv_heads, head_dim]
    value: Tensor,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    is_chunked: bool = False,
    sinks: Tensor | None = None,  # [num_heads]
    horizons: Tensor | None = None,  # [num_queries]
) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    positions = torch.arange(len(key))
    distance = positions[-len(query) :, None] - positions
    is_ahead = distance < 0 if horizons is None else positions > horizons[:, None]
    is_hidden = is_ahead | (distance >= (window or len(key)))
    if window and is_chunked:
        is_hidden |= positions[-len(query) :, None] // window != positions // window
    scores = scores.masked_fill(is_hidden, -math.inf)
    log_mass = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_mass = log_mass.logaddexp(sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - log_mass).exp(), value)


class ReferenceModel:
    """In float64 it is the truth. In a narrower dtype it shows what rounding may fairly cost."""

    def __init__(
        self,
        model: TinyModel,
        dtype: torch.dtype = torch.float64,
        changes: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`changes` are added to the weights of those names."""
        self._model = model
        self._weights = {name: weight.to(dtype) for name, weight in model.weights.items()}
        if model.is_tied:
            self._weights["lm_head.weight"] = self._weights["model.embed_tokens.weight"]
        for name, change in (changes or {}).items():
            self._weights[name] = self._weights[name] + change.to(dtype)

    def logprobs(self, token_ids: Sequence[int]) -> Tensor:
        """[num_tokens, vocab_size] float64: row `i` is about the token after `token_ids[i]`."""
        forward = self._gpt_neox if self._model.model_type == "gpt_neox" else self._llama
        return forward(torch.tensor(token_ids)).double().log_softmax(-1)

    def _llama(self, token_ids: Tensor) -> Tensor:
        x = self._weights["model.embed_tokens.weight"][token_ids]
        for index, window in enumerate(self._model.windows):
            layer = f"model.layers.{index}"
            y = self._rms_norm(f"{layer}.input_layernorm", x)
            query, key, value = (self._linear(f"{layer}.self_attn.{p}_proj", y) for p in "qkv")
            attended = self._attend(query, key, value, window)
            x = x + self._linear(f"{layer}.self_attn.o_proj", attended)
            y = self._rms_norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{p}_proj", y) for p in ("gate", "up"))
            x = x + self._linear(f"{layer}.mlp.down_proj", F.silu(gate) * up)
        return self._linear("lm_head", self._rms_norm("model.norm", x))

    def _gpt_neox(self, token_ids: Tensor) -> Tensor:
        x = self._weights["gpt_neox.embed_in.weight"][token_ids]
        for index, window in enumerate(self._model.windows):
            layer = f"gpt_neox.layers.{index}"
            y = self._layer_norm(f"{layer}.input_layernorm", x)
            qkv = self._linear(f"{layer}.attention.query_key_value", y)
            query, key, value = qkv.view(len(x), self._model.num_heads, 3, -1).unbind(2)
            attended = self._attend(query, key, value, window)
            y = self._layer_norm(f"{layer}.post_attention_layernorm", x)
            y = F.gelu(self._linear(f"{layer}.mlp.dense_h_to_4h", y))
            x = x + self._linear(f"{layer}.attention.dense", attended)
            x = x + self._linear(f"{layer}.mlp.dense_4h_to_h", y)
        return self._linear("embed_out", self._layer_norm("gpt_neox.final_layer_norm", x))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        model = self._model
        query, key, value = (x.reshape(len(x), -1, model.head_dim) for x in (query, key, value))
        angles = rotary_angles(len(query), model.rotary_dim, model.theta)
        query, key = rotate(query, angles), rotate(key, angles)
        heads = dense_attention(query, key, value, scale=model.head_dim**-0.5, window=window)
        return heads.flatten(1)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _rms_norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[1:], self._weights[f"{name}.weight"], self._model.eps)

    def _layer_norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.layer_norm(x, x.shape[1:], weight, bias, self._model.eps)
