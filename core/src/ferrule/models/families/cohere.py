"""Command R7B and Command A: one norm feeds attention and the MLP side by side.

Only the layers with a window know positions. The others do not rotate their queries and keys.
"""

from dataclasses import replace

from ferrule.backend import Norm, NormSpec

from ..config import ModelConfig
from ..loader import Loader
from ..rotary import evens_first
from ..traced import Traced
from .llama import Llama
from .windows import layer_windows


class Cohere2(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        eps = self.config.number("layer_norm_eps", 1e-5)
        self.norm = replace(self.norm, kind="layer", eps=eps)
        self.logit_scale = self.config.number("logit_scale", 0.0625)

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        return super().forward(load, token_ids) * self.logit_scale

    def block(self, layer: Loader, x: Traced) -> Traced:
        y = self.normalize(layer, "input_layernorm", x)
        return x + self.self_attention(layer, y) + self.feed_forward(layer, y)

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        sizes = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        *rotated, values = self.take_qkv(layer, "self_attn", *sizes)
        q, k = (layer.matmul(x, evens_first(matrix, self.head_dim)) for matrix in rotated)
        v = layer.matmul(x, values)
        if self.windows[layer.index]:
            q, k = (layer.rotate(heads, self.rotaries[layer.index]) for heads in (q, k))
        heads = layer.attend(q, k, v, self.attention_spec(layer.index))
        return layer.linear(heads, "self_attn.o_proj", x.width, bias=self.out_bias)

    def build_norm(self, load: Loader, name: str, spec: NormSpec) -> Norm:
        return load.norm(name, spec, bias=False)

    def read_windows(self, num_layers: int) -> list[int | None]:
        period = self.config.size("sliding_window_pattern", 4)
        return layer_windows(self.config, num_layers, lambda index: (index + 1) % period != 0)
