"""GPT-2: learned positions, and matrices that are stored transposed."""

from ferrule.backend import AttentionSpec, CacheSpec, NormSpec

from ..config import ModelConfig
from ..family import ACTIVATIONS, Family, ModelSpec
from ..loader import Loader
from ..traced import Traced


class GPT2(Family):
    leftovers = r".*\.attn\.(bias|masked_bias)"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        config.require(is_causal=True, add_cross_attention=False, per_layer_config={})

        def size(key: str, alias: str, default: int) -> int:
            return config.size(alias if alias in config.fields else key, default)

        hidden_size = size("n_embd", "hidden_size", 768)
        num_heads = size("n_head", "num_attention_heads", 12)
        if hidden_size % num_heads:
            raise config.error(f"n_embd={hidden_size}, no multiple of {num_heads} heads")
        self.spec = ModelSpec(vocab_size=config.size("vocab_size"), hidden_size=hidden_size)
        self.max_positions = size("n_positions", "max_position_embeddings", 1024)

        cache = CacheSpec(num_kv_heads=num_heads, head_dim=hidden_size // num_heads)
        scale = cache.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
        self.attention = [
            AttentionSpec(num_heads=num_heads, scale=scale / (1 + by_depth * index), cache=cache)
            for index in range(size("n_layer", "num_hidden_layers", 12))
        ]
        eps = config.number("layer_norm_epsilon", 1e-5)
        self.norm = NormSpec(kind="layer", size=hidden_size, eps=eps)
        self.activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
        self.mlp_size = config.size("n_inner", 4 * hidden_size)

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        model, hidden = load.find(["transformer.", ""], "wte.weight"), self.spec.hidden_size
        table = load.matrix(f"{model}wte", self.spec.vocab_size, hidden)
        positions = load.matrix(f"{model}wpe", self.max_positions, hidden)
        x = load.embed(token_ids, table) + load.embed(load.positions, positions)
        for layer in load.layers(f"{model}h", len(self.attention)):
            x = x + self.self_attention(layer, layer.norm("ln_1", self.norm)(x))
            x = x + self.feed_forward(layer, layer.norm("ln_2", self.norm)(x))
        x = load.norm(f"{model}ln_f", self.norm)(x)
        return load.head(x, "lm_head", table, tied=self.config.flag("tie_word_embeddings", True))

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        qkv = layer.matrix("attn.c_attn", 3 * x.width, x.width, bias=True, transposed=True)
        q, k, v = (layer.matmul(x, part) for part in qkv.split(*[x.width] * 3))
        heads = layer.attend(q, k, v, self.attention[layer.index])
        return _conv1d(layer, heads, "attn.c_proj", x.width)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        inner = _conv1d(layer, x, "mlp.c_fc", self.mlp_size).activate(self.activation)
        return _conv1d(layer, inner, "mlp.c_proj", x.width)


def _conv1d(load: Loader, x: Traced, name: str, num_rows: int) -> Traced:
    return load.matmul(x, load.matrix(name, num_rows, x.width, bias=True, transposed=True))
