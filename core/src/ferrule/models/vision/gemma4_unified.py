"""The image encoder of Gemma 4 12B, which has no tower: one matmul embeds each square of pixels."""

from torch import Tensor, nn

from ferrule.backend import NormSpec

from .config import GEMMA4_TOKEN_COUNTS, ImageConfig
from .loader import TowerLoader
from .tower import biased_linear, squares

TENSORS = r"model\.(vision_embedder|embed_vision)\..*"


class Encoder(nn.Module):
    def __init__(self, load: TowerLoader, config: ImageConfig, hidden_size: int) -> None:
        super().__init__()
        self.tile_size, self.dtype = config.tile_size, load.setup.dtype
        num_inputs, width = 3 * config.tile_size**2, config.size("mm_embed_dim", 3840)
        model = load.at("model")
        load = model.at(model.find(("vision_embedder", "embed_vision"), ".pos_embedding"))

        def norm(name: str, size: int) -> nn.Module:
            return load.norm(name, NormSpec(kind="layer", size=size, eps=1e-5))

        self.embed = nn.Sequential(
            norm("patch_ln1", num_inputs),
            biased_linear(load, "patch_dense", width, num_inputs),
            norm("patch_ln2", width),
        )
        positions = load.tensor("pos_embedding", config.size("mm_posemb_size", 1120), 2, width)
        self.by_width, self.by_height = positions.unbind(1)
        names = [f"embed_vision.{x}embedding_projection" for x in ("", "multimodal_embedder.")]
        self.project = nn.Sequential(
            norm("pos_norm", width),
            load.plain_norm(NormSpec(kind="rms", size=width, eps=config.number("rms_norm_eps"))),
            load.linear(model.matrix(model.find(names, ".weight"), hidden_size, width)),
        )
        self.peak_bytes = max(GEMMA4_TOKEN_COUNTS) * 16 * (num_inputs + max(width, hidden_size))

    def forward(self, pixels: Tensor) -> Tensor:
        """From [height, width, 3] in whole tiles to a row for each tile, line by line."""
        tiles = squares(pixels, self.tile_size).flatten(2)
        positions = self.by_height[: tiles.shape[0], None] + self.by_width[: tiles.shape[1]]
        x = self.embed((tiles.flatten(0, 1) / 255).to(self.dtype))
        return self.project(x + positions.flatten(0, 1))
