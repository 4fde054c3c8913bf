"""Phi-3, Phi-3.5 and Phi-4: Llama with fused products, a window, and longrope."""

from ferrule.backend import MLP
from ferrule.weights.stored import Matrix

from ..loader import Loader
from .llama import Llama
from .windows import window


class Phi3(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    has_partial_rotary = True

    def read_windows(self, num_layers: int) -> list[int | None]:
        return [window(self.config)] * num_layers

    def take_qkv(self, load: Loader, name: str, q_size: int, kv_size: int) -> list[Matrix]:
        qkv = load.matrix(f"{name}.qkv_proj", q_size + 2 * kv_size, self.spec.hidden_size)
        return qkv.split(q_size, kv_size, kv_size)

    def build_mlp(self, load: Loader, name: str, index: int) -> MLP:
        size, hidden = self.mlp_size, self.spec.hidden_size
        gate, up = load.matrix(f"{name}.gate_up_proj", 2 * size, hidden).split(size, size)
        down = load.matrix(f"{name}.down_proj", hidden, size)
        return load.mlp(self.mlp, gate=gate, up=up, down=down)
