"""Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices, a window, and longrope.

Phi-3-vision and Phi-3.5-vision are the same, behind a CLIP tower.
"""

from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from ..vision import phi3_v
from ..vision.config import ImageConfig
from ..vision.loader import TowerLoader
from .llama import Llama
from .windows import window


class Phi3(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    has_partial_rotary = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.get("model_type") == "phi3_v":
            self.expect_images(r"model\.vision_embed_tokens\..*")
        if self.takes_images:
            self.images = ImageConfig.of_phi3_v(config)
            self.leftovers += f"|{phi3_v.leftovers(self.images)}"

    def read_windows(self, num_layers: int) -> list[int | None]:
        return [window(self.config)] * num_layers

    def take_qkv(self, load: Loader, name: str, q_size: int, kv_size: int) -> list[Matrix]:
        qkv = load.matrix(f"{name}.qkv_proj", q_size + 2 * kv_size, self.spec.hidden_size)
        return qkv.split(q_size, kv_size, kv_size)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        size = self.mlp_size
        fused = layer.matrix("mlp.gate_up_proj", 2 * size, x.width)
        gate, up = (layer.matmul(x, part) for part in fused.split(size, size))
        return layer.linear(gate.activate(self.mlp.activation) * up, "mlp.down_proj", x.width)

    def build_image_encoder(self, load: TowerLoader) -> phi3_v.Encoder:
        return phi3_v.Encoder(load, self.images, self.spec.hidden_size)
