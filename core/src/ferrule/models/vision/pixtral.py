"""The image encoder of Mistral 3: Pixtral's tower, and a projector that merges patches."""

from torch import Tensor, nn

from ferrule.backend import NormSpec, Weight
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from .config import ImageConfig
from .loader import TowerLoader
from .native import GridAttention, NativeEncoder
from .tower import TOWER_ACTIVATIONS, squares

TENSORS = r"(model\.)?(vision_tower|multi_modal_projector)\..*"


class Encoder(NativeEncoder):
    def __init__(self, load: TowerLoader, model: ModelConfig, text_norm: NormSpec) -> None:
        """The projector gives rows of the size of `text_norm`, and takes its epsilon."""
        super().__init__(load, config := ImageConfig.of_pixtral(model), "num_attention_heads")
        start = load.find(("", "model."), "vision_tower.ln_pre.weight")
        width, patch, name = config.size("hidden_size"), config.patch_size, f"{start}vision_tower"
        kernel = load.stored(f"{name}.patch_conv.weight", width, 3, patch, patch).flatten(1)
        self.embed = load.linear(Matrix(f"{name}.patch_conv", 3 * patch**2, Weight(kernel), None))
        self.first_norm = _rms_norm(load, f"{name}.ln_pre", width)
        self.layers = nn.ModuleList(
            _Layer(load, f"{name}.transformer.layers.{index}", config)
            for index in range(config.size("num_hidden_layers"))
        )

        name, size = f"{start}multi_modal_projector", text_norm.size
        bias, merged = model.flag("multimodal_projector_bias", False), width * config.merge**2
        self.last_norm = _rms_norm(load, f"{name}.norm", width, text_norm.eps)
        self.merge = load.linear(load.matrix(f"{name}.patch_merger.merging_layer", width, merged))
        self.up = load.linear(load.matrix(f"{name}.linear_1", size, width, bias=bias))
        self.activation = model.choice("projector_hidden_act", TOWER_ACTIVATIONS, "gelu")
        self.down = load.linear(load.matrix(f"{name}.linear_2", size, size, bias=bias))
        most_a_side = -(-config.size("longest_edge") // config.tile_size)
        self.peak_bytes = self.peak_bytes_for(most_a_side**2, size)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patches(pixels)
        attention = GridAttention(patches, self.frequencies[::2], self.frequencies[1::2])
        x = self.first_norm(self.embed(patches.flatten(2).flatten(0, 1)))
        for layer in self.layers:
            x = layer(x, attention)
        tiles = squares(self.last_norm(x).unflatten(0, patches.shape[:2]), self.config.merge)
        rows = self.merge(tiles.movedim(-1, 2).flatten(2).flatten(0, 1))
        return self.down(self.activation(self.up(rows)))


class _Layer(nn.Module):
    def __init__(self, load: TowerLoader, name: str, config: ImageConfig) -> None:
        super().__init__()
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.activation = config.choice("hidden_act", TOWER_ACTIVATIONS)
        self.attention_norm = _rms_norm(load, f"{name}.attention_norm", width)
        self.query, self.key, self.value, self.out = (
            load.linear(load.matrix(f"{name}.attention.{part}_proj", width, width))
            for part in "qkvo"
        )
        self.mlp_norm = _rms_norm(load, f"{name}.ffn_norm", width)
        self.gate = load.linear(load.matrix(f"{name}.feed_forward.gate_proj", inner, width))
        self.up = load.linear(load.matrix(f"{name}.feed_forward.up_proj", inner, width))
        self.down = load.linear(load.matrix(f"{name}.feed_forward.down_proj", width, inner))

    def forward(self, x: Tensor, attention: GridAttention) -> Tensor:
        y = self.attention_norm(x)
        x = x + self.out(attention(self.query(y), self.key(y), self.value(y)))
        y = self.mlp_norm(x)
        return x + self.down(self.activation(self.gate(y)) * self.up(y))


def _rms_norm(load: TowerLoader, name: str, size: int, eps: float = 1e-5) -> nn.Module:
    return load.norm(name, NormSpec(kind="rms", size=size, eps=eps))
