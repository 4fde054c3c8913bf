"""The vision transformer of CLIP and SigLIP.

It is made of the backend's `Linear` and `Norm`, so it runs on the backend's kernels.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ferrule.backend import NormSpec, Weight
from ferrule.backend.ops.pointwise import ACTIVATIONS as FUNCTIONS
from ferrule.weights.stored import Matrix

from ..family import ACTIVATIONS
from .config import MAX_TILES, ImageConfig
from .loader import TowerLoader

_PATCHES_AT_ONCE = 2400
TOWER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    **{name: FUNCTIONS[kind] for name, kind in ACTIVATIONS.items()},
}


class Normalize(nn.Module):
    """From uint8 [..., 3] to float32."""

    def __init__(self, load: TowerLoader, config: ImageConfig) -> None:
        super().__init__()
        self.mean, self.std = (
            torch.tensor(colour, device=load.setup.device) for colour in (config.mean, config.std)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels / 255 - self.mean) / self.std


class Tower(nn.Module):
    """With `is_clip` it has a class token and a first norm; without, a bias and a last norm."""

    def __init__(
        self, load: TowerLoader, name: str, config: ImageConfig, num_layers: int, *, is_clip: bool
    ) -> None:
        super().__init__()
        self.config, self.dtype = config, load.setup.dtype
        width, patch = config.size("hidden_size"), config.patch_size
        self.merged_width = width * config.merge**2
        self.num_tokens = config.patches_a_side**2 + is_clip
        self.tiles_at_once = min(max(_PATCHES_AT_ONCE // self.num_tokens, 1), MAX_TILES + 1)
        self.normalize = Normalize(load, config)

        inputs = f"{name}.embeddings"
        kernel = load.stored(f"{inputs}.patch_embedding.weight", width, 3, patch, patch)
        bias = None if is_clip else load.stored(f"{inputs}.patch_embedding.bias", width)
        self.embed = load.linear(Matrix(inputs, 3 * patch**2, Weight(kernel.flatten(1)), bias))
        self.positions = load.tensor(f"{inputs}.position_embedding.weight", self.num_tokens, width)
        self.class_token = load.tensor(f"{inputs}.class_embedding", width) if is_clip else None

        norm = NormSpec(kind="layer", size=width, eps=config.number("layer_norm_eps"))
        layers = [
            _Layer(load, f"{name}.encoder.layers.{i}", config, norm) for i in range(num_layers)
        ]
        self.layers = (
            nn.Sequential(load.norm(f"{name}.pre_layrnorm", norm), *layers)
            if is_clip
            else nn.Sequential(*layers, load.norm(f"{name}.post_layernorm", norm))
        )

    def forward(self, tiles: Tensor) -> Tensor:
        """From normalised [num_tiles, height, width, 3] to [num_tiles, side, side, merged_width].

        Pass at most `tiles_at_once`.
        """
        side, patch = self.config.patches_a_side, self.config.patch_size
        patches = squares(tiles[:, : side * patch, : side * patch], patch).movedim(-1, -3)
        x = self.embed(patches.reshape(len(tiles), side**2, -1).to(self.dtype))
        if self.class_token is not None:
            x = torch.cat((self.class_token.expand(len(x), 1, -1), x), dim=1)
        x = self.layers(x + self.positions)[:, -(side**2) :]
        return squares(x.unflatten(1, (side, side)), self.config.merge).flatten(3)

    def peak_bytes(self, *, pixel_bytes: int, row_values: int) -> int:
        """Of an encoder that also holds so much for each of an image's pixels and rows.

        It allows for float32 throughout, and for an attention that writes its scores out.
        """
        config = self.config
        scores = config.size("num_attention_heads") * self.num_tokens
        per_token = 8 * config.size("hidden_size") + 12 * config.patch_size**2
        per_token += max(4 * config.size("intermediate_size"), 2 * scores)
        per_tile = config.tile_size**2 * pixel_bytes + 4 * row_values * config.rows_a_side**2
        return 4 * per_token * self.num_tokens * self.tiles_at_once + per_tile * (MAX_TILES + 1)


class _Layer(nn.Module):
    def __init__(self, load: TowerLoader, name: str, config: ImageConfig, norm: NormSpec) -> None:
        super().__init__()
        width, inner = norm.size, config.size("intermediate_size")
        self.head_dim = head_dim(config, "num_attention_heads")
        self.activation = config.choice("hidden_act", TOWER_ACTIVATIONS)
        self.attention_norm = load.norm(f"{name}.layer_norm1", norm)
        self.query, self.key, self.value, self.out = (
            biased_linear(load, f"{name}.self_attn.{part}_proj", width, width)
            for part in ("q", "k", "v", "out")
        )
        self.mlp_norm = load.norm(f"{name}.layer_norm2", norm)
        self.up = biased_linear(load, f"{name}.mlp.fc1", inner, width)
        self.down = biased_linear(load, f"{name}.mlp.fc2", width, inner)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._attend(self.attention_norm(x))
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))

    def _attend(self, x: Tensor) -> Tensor:
        return self.out(attend(self.query(x), self.key(x), self.value(x), self.head_dim))


def head_dim(config: ImageConfig, key: str) -> int:
    """`key` is the field with the number of heads."""
    width, num_heads = config.size("hidden_size"), config.size(key)
    if width % num_heads:
        raise config.error(f"an image tower {width} wide, no multiple of {num_heads} heads")
    return width // num_heads


def attend(
    query: Tensor, key: Tensor, value: Tensor, head_dim: int, scale: float | None = None
) -> Tensor:
    """Each is [num_tiles, num_tokens, width], and a token sees all those of its tile."""
    q, k, v = (x.unflatten(2, (-1, head_dim)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2)


def biased_linear(load: TowerLoader, name: str, num_rows: int, width: int) -> nn.Module:
    return load.linear(load.matrix(name, num_rows, width, bias=True))


def squares(grid: Tensor, size: int) -> Tensor:
    """From [..., height, width, depth] to [..., height / size, width / size, size, size, depth]."""
    return grid.unflatten(-2, (-1, size)).unflatten(-4, (-1, size)).transpose(-3, -4)
