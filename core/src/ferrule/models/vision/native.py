"""What the towers share that take an image in one piece, at its own resolution."""

import torch
from torch import Tensor, nn

from ferrule.backend import Rotary, RotarySpec

from ..rotary import cos_and_sin
from .config import ImageConfig
from .loader import TowerLoader
from .tower import Normalize, attend, head_dim, squares


class NativeEncoder(nn.Module):
    """It takes [height, width, 3] in whole tiles, and gives a row for each tile, line by line."""

    def __init__(self, load: TowerLoader, config: ImageConfig, heads_key: str) -> None:
        super().__init__()
        self.config, self.setup = config, load.setup
        self.normalize, self.head_dim = Normalize(load, config), head_dim(config, heads_key)
        if self.head_dim % 4:
            raise config.error(f"an image tower with heads of {self.head_dim}, no multiple of 4")
        rope = config.nested("rope_parameters") if config.get("rope_parameters") else config
        theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
        self.frequencies = 1 / theta ** (torch.arange(0, self.head_dim, 2).float() / self.head_dim)

    def patches(self, pixels: Tensor) -> Tensor:
        """[down, across, 3, patch_size, patch_size], normalised and in the model's dtype."""
        image = self.normalize(pixels).to(self.setup.dtype)
        return squares(image, self.config.patch_size).movedim(-1, -3)

    def peak_bytes_for(self, most_rows: int, row_width: int) -> int:
        """No image outgrows the context. Attention must not write its scores out."""
        config, setup, itemsize = self.config, self.setup, self.setup.dtype.itemsize
        num_rows = min(most_rows, setup.limits.max_seq_blocks * setup.block_size)
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        layer = max((8 * itemsize + 16) * width, itemsize * (4 * width + 3 * inner))
        per_patch = layer + 30 * config.patch_size**2 + 16 * self.head_dim
        return num_rows * (config.merge**2 * per_patch + 3 * itemsize * row_width)


class GridAttention:
    """Attention among one image's patches. Half of the angles go by height, and half by width."""

    def __init__(
        self, patches: Tensor, by_height: Tensor, by_width: Tensor, scale: float | None = None
    ) -> None:
        """It takes the image's patches for their grid and device, and each axis's frequencies."""
        places = torch.cartesian_prod(*map(torch.arange, patches.shape[:2])).float()
        angles = torch.cat((places[:, :1] * by_height, places[:, 1:] * by_width), dim=1)
        self._head_dim = size = 2 * angles.shape[1]
        table = cos_and_sin(angles).to(patches.device)
        self._rotary = Rotary(RotarySpec(head_dim=size, dim=size), table)
        self._scale = scale
        self._rows = torch.arange(len(table), device=patches.device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [num_patches, width]."""
        query, key = (self._rotary(x, self._rows) for x in (query, key))
        return attend(query[None], key[None], value[None], self._head_dim, self._scale)[0]
