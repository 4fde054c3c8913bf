"""The image encoder of Gemma 4: layers like Gemma's own, whose patches are averaged in squares."""

import torch
from torch import Tensor, nn

from ferrule.backend import NormSpec

from .config import GEMMA4_TOKEN_COUNTS, ImageConfig
from .loader import TowerLoader
from .native import GridAttention, NativeEncoder
from .tower import TOWER_ACTIVATIONS, squares

TENSORS = r"model\.(vision_tower|embed_vision)\..*"
_NAME = "model.vision_tower"


class Encoder(NativeEncoder):
    def __init__(self, load: TowerLoader, config: ImageConfig, hidden_size: int) -> None:
        super().__init__(load, config, "num_attention_heads")
        config.require(
            head_dim=self.head_dim, num_key_value_heads=config.size("num_attention_heads")
        )
        width, inputs = config.size("hidden_size"), f"{_NAME}.patch_embedder"
        self.embed = load.linear(
            load.matrix(f"{inputs}.input_proj", width, 3 * config.patch_size**2)
        )
        shape = 2, config.size("position_embedding_size"), width
        self.by_width, self.by_height = load.tensor(f"{inputs}.position_embedding_table", *shape)
        self.layers = nn.ModuleList(
            _Layer(load.at(f"{_NAME}.encoder.layers.{index}"), config, self.head_dim)
            for index in range(config.size("num_hidden_layers"))
        )
        self.standard = [
            load.tensor(f"{_NAME}.std_{part}", width, dtype=torch.float32)
            for part in ("bias", "scale") * config.flag("standardize", False)
        ]
        self.norm = load.plain_norm(_rms(config, width))
        name = "model.embed_vision.embedding_projection"
        self.project = load.linear(load.matrix(name, hidden_size, width))
        self.peak_bytes = self.peak_bytes_for(max(GEMMA4_TOKEN_COUNTS), hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patches(pixels).movedim(2, -1)
        (down, across, *_), frequencies = patches.shape, self.frequencies[::2]
        attention = GridAttention(patches, frequencies, frequencies, scale=1.0)
        positions = self.by_height[:down, None] + self.by_width[:across]
        x = self.embed(patches.reshape(down * across, -1)) + positions.flatten(0, 1)
        for layer in self.layers:
            x = layer(x, attention)
        tiles = squares(x.unflatten(0, (down, across)), self.config.merge).flatten(0, 1)
        rows = tiles.mean(dim=(1, 2), dtype=torch.float32) * x.shape[1] ** 0.5
        if self.standard:
            bias, scale = self.standard
            rows = (rows - bias) * scale
        return self.project(self.norm(rows.to(x.dtype)))


class _Layer(nn.Module):
    def __init__(self, load: TowerLoader, config: ImageConfig, head_dim: int) -> None:
        super().__init__()
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.activation = config.choice("hidden_activation", TOWER_ACTIVATIONS)
        self.head_dim = head_dim
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            load.norm(f"{name}_layernorm", _rms(config, width))
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.query, self.key, self.value, self.out = (
            _Linear(load.at(f"self_attn.{part}_proj"), config, width, width) for part in "qkvo"
        )
        self.query_norm, self.key_norm = (
            load.norm(f"self_attn.{part}_norm", _rms(config, head_dim)) for part in "qk"
        )
        self.value_norm = load.plain_norm(_rms(config, head_dim))
        self.gate = _Linear(load.at("mlp.gate_proj"), config, inner, width)
        self.up = _Linear(load.at("mlp.up_proj"), config, inner, width)
        self.down = _Linear(load.at("mlp.down_proj"), config, width, inner)

    def forward(self, x: Tensor, attention: GridAttention) -> Tensor:
        y = self.before_attention(x)
        query = self._for_rotation(self.query_norm(self.query(y)))
        key = self._for_rotation(self.key_norm(self.key(y)))
        y = self.out(attention(query, key, self.value_norm(self.value(y))))
        x = x + self.after_attention(y)
        y = self.before_mlp(x)
        return x + self.after_mlp(self.down(self.activation(self.gate(y)) * self.up(y)))

    def _for_rotation(self, heads: Tensor) -> Tensor:
        """A head's first half rotates within itself by width, and its second by height."""
        quarters = heads.unflatten(1, (-1, 2, 2, self.head_dim // 4))
        return quarters.flip(2).transpose(2, 3).flatten(1)


class _Linear(nn.Module):
    """The smaller models clamp its input and its output, as they did in training."""

    def __init__(self, load: TowerLoader, config: ImageConfig, num_rows: int, width: int) -> None:
        super().__init__()
        self.linear = load.linear(load.matrix("linear", num_rows, width))
        names = "input_min", "input_max", "output_min", "output_max"
        is_clamped = config.flag("use_clipped_linears", False)
        self.bounds = [load.tensor(name) for name in names * is_clamped]

    def forward(self, x: Tensor) -> Tensor:
        if not self.bounds:
            return self.linear(x)
        return self.linear(x.clamp(*self.bounds[:2])).clamp(*self.bounds[2:])


def _rms(config: ImageConfig, size: int) -> NormSpec:
    return NormSpec(kind="rms", size=size, eps=config.number("rms_norm_eps"))
