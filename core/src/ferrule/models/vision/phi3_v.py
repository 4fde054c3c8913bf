"""The image encoder of Phi-3-vision and Phi-3.5-vision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ImageConfig
from .loader import TowerLoader
from .tower import Tower, biased_linear, squares

_NAME = "model.vision_embed_tokens"
_TOWER = f"{_NAME}.img_processor.vision_model"


def leftovers(config: ImageConfig) -> str:
    """Matches the tensors that the encoder has no use for, such as the tower's last layers."""
    layers = range(_num_layers(config), config.size("num_hidden_layers"))
    unused = [rf"encoder\.layers\.{index}\..*" for index in layers]
    unused += [r"post_layernorm\..*", r"embeddings\.position_ids"]
    return rf"{_NAME}\.wte\.weight|{_TOWER}\.({'|'.join(unused)})"


def _num_layers(config: ImageConfig) -> int:
    depth, index = config.size("num_hidden_layers"), config.get("layer_idx", -2)
    if type(index) is not int or not -depth - 1 <= index <= depth:
        raise config.error(f"layer_idx={index!r}, and its image tower has {depth} layers")
    return index % (depth + 1)  # state 0 is the first layer's input


class Encoder(nn.Module):
    def __init__(self, load: TowerLoader, config: ImageConfig, hidden_size: int) -> None:
        super().__init__()
        self.tower = Tower(load, _TOWER, config, _num_layers(config), is_clip=True)
        width = self.tower.merged_width
        self.line_end = load.tensor(f"{_NAME}.sub_GN", 1, 1, 1, width)[0]
        self.separator = load.tensor(f"{_NAME}.glb_GN", 1, 1, width)[0]
        self.up = biased_linear(load, f"{_NAME}.img_projection.0", hidden_size, width)
        self.down = biased_linear(load, f"{_NAME}.img_projection.2", hidden_size, hidden_size)
        row_values = 4 * (width + hidden_size)
        self.peak_bytes = self.tower.peak_bytes(pixel_bytes=40, row_values=row_values)

    def forward(self, pixels: Tensor) -> Tensor:
        """From [height, width, 3], whole tiles, to the rows of those and then of an overview."""
        size = self.tower.config.tile_size
        image = self.tower.normalize(pixels)
        overview = F.interpolate(image.movedim(2, 0)[None], (size, size), mode="bicubic")
        tiles = torch.cat((overview.movedim(1, 3), squares(image, size).flatten(0, 1)))
        features = torch.cat([self.tower(some) for some in tiles.split(self.tower.tiles_at_once)])
        grid = features[1:].unflatten(0, (len(image) // size, -1)).transpose(1, 2)
        detail = grid.flatten(0, 1).flatten(1, 2)
        rows = torch.cat((self._lines(detail), self.separator, self._lines(features[0])))
        return self.down(F.gelu(self.up(rows)))

    def _lines(self, grid: Tensor) -> Tensor:
        """From [height, width, depth] to rows, with a marker after each line."""
        return torch.cat((grid, self.line_end.expand(len(grid), 1, -1)), dim=1).flatten(0, 1)
