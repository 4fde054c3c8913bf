"""Idefics3 and SmolVLM: Llama, behind a SigLIP tower."""

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from ..vision.config import ImageConfig
from ..vision.loader import TowerLoader
from ..vision.tower import Tower
from .llama import Llama


class Idefics3(Llama):
    prefixes = ("model.text_model.",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.nested("text_config"))
        self.config.require(model_type="llama")
        self.expect_images(r"model\.(vision_model|connector)\..*")
        if self.takes_images:
            self.images = ImageConfig.of_idefics3(config)

    def build_image_encoder(self, load: TowerLoader) -> "Encoder":
        return Encoder(load, self.images, self.spec.hidden_size)


class Encoder(nn.Module):
    def __init__(self, load: TowerLoader, config: ImageConfig, hidden_size: int) -> None:
        super().__init__()
        num_layers = config.size("num_hidden_layers")
        self.tower = Tower(load, "model.vision_model", config, num_layers, is_clip=False)
        name = "model.connector.modality_projection.proj"
        self.project = load.linear(load.matrix(name, hidden_size, self.tower.merged_width))
        self.peak_bytes = self.tower.peak_bytes(pixel_bytes=3, row_values=2 * hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        """From [num_tiles, height, width, 3] to each tile's rows in turn."""
        groups = map(self.tower.normalize, pixels.split(self.tower.tiles_at_once))
        return torch.cat([self.project(self.tower(tiles)).flatten(0, 2) for tiles in groups])
