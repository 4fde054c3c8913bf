"""The image encoder of Qwen3-VL and Qwen3.5."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ferrule.backend import NormSpec, Weight
from ferrule.weights.stored import Matrix

from .config import ImageConfig
from .loader import TowerLoader
from .native import GridAttention, NativeEncoder
from .tower import TOWER_ACTIVATIONS, biased_linear, squares

TENSORS = r"model\.visual\..*"
_NAME = "model.visual"


class Encoder(NativeEncoder):
    """Beside each row it gives one from each of the `taps`, which are indices of its layers."""

    def __init__(
        self, load: TowerLoader, config: ImageConfig, hidden_size: int, taps: Sequence[int] = ()
    ) -> None:
        super().__init__(load, config, "num_heads")
        width, patch, inputs = config.size("hidden_size"), config.patch_size, f"{_NAME}.patch_embed"
        self.num_frames = config.size("temporal_patch_size")
        shape = width, 3, self.num_frames, patch, patch
        kernel = load.stored(f"{inputs}.proj.weight", *shape).flatten(1)
        bias = load.stored(f"{inputs}.proj.bias", width)
        self.embed = load.linear(Matrix(inputs, kernel.shape[1], Weight(kernel), bias))
        side = math.isqrt(config.size("num_position_embeddings"))
        positions = load.tensor(f"{_NAME}.pos_embed.weight", side**2, width)
        self.positions = positions.T.unflatten(1, (side, side))
        self.layers = nn.ModuleList(
            _Layer(load, f"{_NAME}.blocks.{index}", config) for index in range(config.size("depth"))
        )

        merged = width * config.merge**2
        self.merger = _Merger(load, f"{_NAME}.merger", width, merged, hidden_size)
        self.taps = {
            layer: _Merger(load, f"{_NAME}.deepstack_merger_list.{i}", merged, merged, hidden_size)
            for i, layer in enumerate(taps)
        }
        most_rows = config.size("longest_edge") // config.tile_size**2
        self.peak_bytes = self.peak_bytes_for(most_rows, hidden_size * (1 + len(taps)))

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patches(pixels)
        grid, frequencies = patches.shape[:2], self.frequencies[::2]
        attention = GridAttention(patches, frequencies, frequencies)
        frames = patches[:, :, :, None].expand(-1, -1, -1, self.num_frames, -1, -1)  # a still video
        x = self.embed(frames.reshape(grid.numel(), -1)) + self._positions(grid)

        def by_tile(x: Tensor) -> Tensor:
            return squares(x.unflatten(0, grid), self.config.merge).flatten(2).flatten(0, 1)

        tapped = []
        for index, layer in enumerate(self.layers):
            x = layer(x, attention)
            if index in self.taps:
                tapped.append(self.taps[index](by_tile(x)))
        return torch.cat((self.merger(by_tile(x)), *tapped), dim=1)

    def _positions(self, grid: torch.Size) -> Tensor:
        """The learnt square of positions, stretched over the image's patches."""
        square = self.positions[None].float()
        stretched = F.interpolate(square, tuple(grid), mode="bilinear", align_corners=True)
        return stretched[0].flatten(1).T.to(self.setup.dtype).contiguous()


class _Layer(nn.Module):
    def __init__(self, load: TowerLoader, name: str, config: ImageConfig) -> None:
        super().__init__()
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.activation = config.choice("hidden_act", TOWER_ACTIVATIONS)
        self.attention_norm = _layer_norm(load, f"{name}.norm1", width)
        self.qkv = biased_linear(load, f"{name}.attn.qkv", 3 * width, width)
        self.out = biased_linear(load, f"{name}.attn.proj", width, width)
        self.mlp_norm = _layer_norm(load, f"{name}.norm2", width)
        self.up = biased_linear(load, f"{name}.mlp.linear_fc1", inner, width)
        self.down = biased_linear(load, f"{name}.mlp.linear_fc2", width, inner)

    def forward(self, x: Tensor, attention: GridAttention) -> Tensor:
        x = x + self.out(attention(*self.qkv(self.attention_norm(x)).chunk(3, dim=1)))
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))


class _Merger(nn.Module):
    """From a tile's patches, side by side, to its row. It normalises each run of `norm_size`."""

    def __init__(
        self, load: TowerLoader, name: str, norm_size: int, width: int, hidden_size: int
    ) -> None:
        super().__init__()
        self.norm, self.norm_size = _layer_norm(load, f"{name}.norm", norm_size), norm_size
        self.up = biased_linear(load, f"{name}.linear_fc1", width, width)
        self.down = biased_linear(load, f"{name}.linear_fc2", hidden_size, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x.reshape(-1, self.norm_size)).reshape(x.shape)
        return self.down(F.gelu(self.up(normed)))


def _layer_norm(load: TowerLoader, name: str, size: int) -> nn.Module:
    return load.norm(name, NormSpec(kind="layer", size=size, eps=1e-6))
