"""The image encoder of Gemma 3: a SigLIP tower, whose patches are averaged in squares."""

from torch import Tensor, nn

from ferrule.backend import NormSpec, Weight
from ferrule.weights.stored import Matrix

from .config import ImageConfig
from .loader import TowerLoader
from .tower import Tower

TENSORS = r"(model\.)?(vision_tower|multi_modal_projector)\..*"
UNUSED = r"(model\.)?vision_tower\.(vision_model\.)?head\..*"


class Encoder(nn.Module):
    def __init__(self, load: TowerLoader, config: ImageConfig, hidden_size: int) -> None:
        super().__init__()
        width, num_layers = config.size("hidden_size"), config.size("num_hidden_layers")
        start = load.find(("", "model."), "multi_modal_projector.mm_soft_emb_norm.weight")
        towers = f"{start}vision_tower.vision_model", f"{start}vision_tower"
        tower = load.find(towers, ".post_layernorm.weight")
        self.tower = Tower(load, tower, config, num_layers, is_clip=False)

        name = f"{start}multi_modal_projector"
        spec = NormSpec(kind="rms", size=width, eps=config.number("layer_norm_eps"))
        self.norm = load.norm(f"{name}.mm_soft_emb_norm", spec, offset=1.0)
        matrix = load.stored(f"{name}.mm_input_projection_weight", width, hidden_size).T
        self.project = load.linear(Matrix(name, width, Weight(matrix)))
        per_patch = 8 * width + 4 * config.size("intermediate_size") + 12 * config.patch_size**2
        self.peak_bytes = 4 * per_patch * self.tower.num_tokens  # attention writes no scores out

    def forward(self, pixels: Tensor) -> Tensor:
        """From one tile, [height, width, 3], to its rows."""
        squares = self.tower(self.tower.normalize(pixels[None])).flatten(0, 2)
        patches = squares.unflatten(1, (self.tower.config.merge**2, -1))
        return self.project(self.norm(patches.mean(dim=1)))
